"""Adapters that run fastrbm on tools that stand in for a GPU. The tools are not part of the project.

`.ci/simulate` runs them when it finds the tools; see docs/architecture.md.
"""
