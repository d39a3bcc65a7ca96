"""The claims that a known layout makes."""

import dataclasses

from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import join
from jax_ema._files.layouts import table
from jax_ema._files.layouts.claims import Claim, Finding
from jax_ema._files.reading.pairing import partners


def list_findings(index: Index, name: str) -> list[Finding]:
    """A layout knows its file, so in a folder it is asked about each."""
    findings = find_in_file(index, name)
    if findings:
        return findings
    for key, member in index.members.items():
        for found in find_in_file(member, name):
            if isinstance(found, Claim):
                found = dataclasses.replace(found, name=join(key, found.name or ""))
            findings.append(found)
    return findings


def find_in_file(index: Index, name: str) -> list[Finding]:
    """What one layout finds, with the trained weights where it leaves those to be looked for."""
    findings: list[Finding] = []
    for found in table.get(name).find(index):
        if isinstance(found, Claim) and found.search != "no" and not found.copies.trained:
            found = partners.pair([found])
            if found.search == "required" and not found.copies.trained:
                continue
            found = _put_average_first(found)
        findings.append(dataclasses.replace(found, layout=name))
    return findings


def _put_average_first(claim: Claim) -> Claim:
    """A layout may say that the model, which had yet to be found, holds the average."""
    copies = claim.copies
    if not copies.is_exchanged or copies.trained is None:
        return claim
    swapped = dataclasses.replace(copies, average=copies.trained, trained=copies.average)
    return dataclasses.replace(claim, copies=swapped)
