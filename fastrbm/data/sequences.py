"""Aligned sequences: their letters as codes, and their weights by similarity."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from fastrbm_kernels.mixed import Mixed

GAP = "-"
# Each alphabet, with the letters that stand for "one of several" in it, and so count as missing.
_ALPHABETS = {"-ACGT": "NRYKMSWBDHVX?", "-ACGU": "NRYKMSWBDHVX?", "-ACDEFGHIKLMNPQRSTVWY": "XBZJUO*?"}
_LEAST_PLAIN_SHARE = 0.9
# With more distinct sequences than this, each one's neighbours are counted among a sample of so many.
MOST_COMPARED = 2**15
_COMPARED_VALUES = 2**24


def is_alignment(data: Any) -> bool:
    if isinstance(data, np.ndarray | pd.Series):
        return data.ndim == 1 and len(data) > 0 and all(isinstance(item, str) for item in data)
    return isinstance(data, list | tuple) and len(data) > 0 and all(isinstance(item, str) for item in data)


def letters_of(sequences: Sequence[str], length: int | None = None) -> np.ndarray:
    """(sequences, sites) of bytes, in capitals and with one sign for gaps."""
    sequences = list(sequences)
    length = len(sequences[0]) if length is None else length
    for number, sequence in enumerate(sequences):
        if len(sequence) != length or not length:
            raise ValueError(
                f"Sequence {number} has {len(sequence)} letters, where the alignment has {length} sites. "
                "Align the sequences first, with '-' for gaps."
            )
        if not sequence.isascii():
            raise ValueError(f"Sequence {number} has a letter that is not ASCII.")
    text = "".join(sequences).upper().replace(".", GAP).encode()
    return np.frombuffer(text, np.uint8).reshape(len(sequences), length)


def alphabet_of(letters: np.ndarray) -> str:
    """DNA's, RNA's or proteins' if the letters fit it, and else just those that occur."""
    counts = np.bincount(letters.ravel(), minlength=128)
    seen = "".join(map(chr, np.flatnonzero(counts)))
    for alphabet, unsure in _ALPHABETS.items():
        plain = counts[list(alphabet[1:].encode())].sum()
        if set(seen) <= set(alphabet + unsure) and plain >= _LEAST_PLAIN_SHARE * (letters.size - counts[ord(GAP)]):
            return alphabet
    if not seen.strip("?"):
        raise ValueError("Every site of the alignment is missing.")
    return seen.replace("?", "")


def unsure_letters(alphabet: str) -> str:
    return _ALPHABETS.get(alphabet, "?")


def codes_of(letters: np.ndarray, alphabet: str) -> np.ndarray:
    """NaN for a letter outside the alphabet."""
    codes = np.full(128, np.nan, np.float16)
    codes[list(alphabet.encode())] = np.arange(len(alphabet))
    return codes[letters]


def spelled(letters: np.ndarray) -> list[str]:
    return [row.tobytes().decode() for row in letters.astype(np.uint8)]


def _neighbours(
    codes: np.ndarray, counts: np.ndarray, units: Mixed, identity: float, device: torch.device
) -> np.ndarray:
    """For distinct sequences that occur so often: how many are at least so identical to each, itself included."""
    rows, least = len(codes), identity * codes.shape[1] - 1e-3
    compared = np.sort(np.random.default_rng(0).permutation(rows)[:MOST_COMPARED])
    step = max(min(_COMPARED_VALUES // units.width, 2048), 1)

    def one_hot(numbers: Any) -> torch.Tensor:
        return units.expand(torch.from_numpy(codes[numbers]).to(device)).nan_to_num_(0)

    others = torch.zeros(rows, dtype=torch.float64, device=device)
    for part in np.split(compared, range(step, len(compared), step)):
        theirs, their_counts = one_hot(part), torch.from_numpy(counts[part]).to(device, torch.float32)
        for start in range(0, rows, step):
            near = (one_hot(slice(start, start + step)) @ theirs.T).ge_(least)
            same = (start <= part) & (part < start + step)
            near[torch.from_numpy(part[same] - start), torch.from_numpy(np.flatnonzero(same))] = 0
            others[start : start + step] += near @ their_counts
    return counts + others.cpu().numpy() * rows / len(compared)


def reweighted(
    codes: np.ndarray, weights: np.ndarray | None, units: Mixed, identity: float, device: torch.device
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct sequences, so that no copy of a held-out one is trained on; and their weights."""
    rows = np.ascontiguousarray(codes).view(f"V{codes.shape[1] * codes.itemsize}")[:, 0]
    _, firsts, places, counts = np.unique(rows, return_index=True, return_inverse=True, return_counts=True)
    distinct = codes[firsts]
    return distinct, np.bincount(places, weights) / _neighbours(distinct, counts, units, identity, device)
