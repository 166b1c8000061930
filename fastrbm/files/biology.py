"""Alignments through Biopython, and genotypes through cyvcf2."""

import re
from typing import TextIO

import numpy as np
import pandas as pd

# HH-suite keeps its notes on structure as if they were sequences.
_ANNOTATIONS = re.compile(r"s[sa]_(pred|conf|dssp)\b")
_INSERTS = re.compile(r"[a-z.]")


def _without_insert_columns(sequences: list[str], gaps: str) -> list[str]:
    """A profile's alignment has small letters and `gaps` where few sequences have anything, and capitals elsewhere."""
    letters = np.array(sequences).view("U1").reshape(len(sequences), -1)
    is_small = (letters >= "a") & (letters <= "z")
    inserted = (is_small | np.isin(letters, list(gaps))).all(0) & is_small.any(0)
    if not (inserted.any() and ((letters >= "A") & (letters <= "Z")).any()):
        return sequences
    return ["".join(row) for row in letters[:, ~inserted].tolist()]


def read_fasta(lines: TextIO) -> pd.Series:
    """Also A2M and A3M, whose inserts are left out. The sequences, by their titles."""
    from Bio.SeqIO.FastaIO import SimpleFastaParser

    records = [record for record in SimpleFastaParser(lines) if not _ANNOTATIONS.match(record[0])]
    titles, sequences = [title for title, _ in records], ["".join(text.split()).rstrip("\0") for _, text in records]
    if not any(sequences):
        raise ValueError("it holds no sequences.")
    if len(set(map(len, sequences))) == 1:
        sequences = _without_insert_columns(sequences, gaps=".")
    elif len({len(_INSERTS.sub("", text)) or -number for number, text in enumerate(sequences)}) == 1:
        sequences = [_INSERTS.sub("", text) for text in sequences]
    for title, text in zip(titles, sequences, strict=True):
        if len(text) != len(sequences[0]):
            raise ValueError(
                f"{title[:40]!r} has {len(text)} letters, where {titles[0][:40]!r} has {len(sequences[0])}. "
                "Align the sequences first, with '-' for gaps."
            )
    return pd.Series(sequences, titles, object)


def read_stockholm(lines: TextIO) -> pd.Series:
    from Bio import AlignIO

    alignment = AlignIO.read(lines, "stockholm")
    sequences = _without_insert_columns([str(record.seq) for record in alignment], gaps="-.")
    return pd.Series(sequences, [record.id for record in alignment], object)


def read_vcf(path: str) -> pd.DataFrame:
    """A row for each person, and for each variant the number of alleles that are not the reference's."""
    try:
        from cyvcf2 import VCF
    except ImportError as error:
        raise ImportError("VCF files need cyvcf2: pip install cyvcf2, or install fastrbm's files extra.") from error
    columns = {}
    try:
        variants = VCF(path)
        people = variants.samples
        for variant in variants if people else ():
            name = f"{variant.CHROM}:{variant.POS}:{variant.REF}:{','.join(variant.ALT)}"
            if name in columns:
                raise ValueError(f"the variant {name} is listed twice.")
            alleles = variant.genotype.array()[:, :-1]  # -1 is missing, and -2 pads a haploid call
            counts = np.where((alleles == -1).any(1), -1, (alleles > 0).sum(1))
            columns[name] = pd.Categorical.from_codes(counts, range(alleles.shape[1] + 1))
    except Exception as error:  # cyvcf2 raises no narrower kind
        raise ValueError(f"this VCF cannot be read: {error}") from error
    if not columns:
        raise ValueError("this VCF holds no genotypes.")
    return pd.DataFrame(columns, pd.Index(people, name="sample"))
