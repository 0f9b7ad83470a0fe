"""Making written parts a corpus that others can see, and telling the user what it holds."""

import shutil
from typing import Any

from oarlock import progress
from oarlock.corpus.counts import Counts
from oarlock.corpus.manifest import FORMAT, MANIFEST_FILE, PROBLEMS_FILE
from oarlock.preprocess import CorpusResult, findings
from oarlock.preprocess.assembly import Part
from oarlock.storage import commits, parts
from oarlock.storage.location import Location, unique_name


def is_current(writer: commits.Writer, wanted: str) -> bool:
    manifest = writer.state
    if manifest is None or manifest["inputs"] != wanted:
        return False
    return {part["name"] for part in manifest["parts"]} <= set(writer.root.names())


def reveal(writer: commits.Writer, written: list[Part]) -> dict[str, Any]:
    """Give staged parts their names, and return the manifest's entries about them."""
    written = sorted((part for part in written if part.counts.docs), key=lambda p: p.position)
    mark = unique_name()
    named = [(part, parts.part_name(index, mark)) for index, part in enumerate(written)]
    parts.reveal(writer, [(part.name, name) for part, name in named])
    counts = Counts()
    for part in written:
        counts += part.counts
    listed = [{"name": name, "docs": part.counts.docs} for part, name in named]
    return {**counts.as_manifest(), "parts": listed}


def show(writer: commits.Writer) -> None:
    """Make the folder show what the pointer names. After a crash, this is what repairs it."""
    manifest, root = writer.state, writer.root
    assert manifest
    parts.sweep(writer, keep=[part["name"] for part in manifest["parts"]])
    (root / MANIFEST_FILE).write_json({"format_version": FORMAT.version, **manifest})
    if manifest.get("problems_file"):
        table = root / commits.STATE / "pieces" / manifest["problems_file"]
        with table.open() as source, (root / PROBLEMS_FILE).writing() as target:
            shutil.copyfileobj(source, target)


def summarise(
    output: Location, manifest: dict[str, Any], reused: bool, scratch: bool
) -> CorpusResult:
    counts = ("docs", "tokens", "records", "repaired", "rejected", "dropped", "labels", "warnings")
    result = CorpusResult(str(output), reused=reused, **{name: manifest[name] for name in counts})
    progress.say(
        f"{'Read' if scratch else f'{output}:'} {result.docs:,} documents, "
        f"{result.tokens:,} tokens"
        f"{' (unchanged)' * reused}. "
        f"Of {result.records:,} records, {result.repaired:,} repaired, {result.rejected:,} rejected"
        + (f", {result.dropped:,} dropped." if result.dropped else ".")
    )
    for line in findings.label_lines(result.labels):
        progress.say(f"  {line}")
    for kind in manifest["problems"]:
        progress.say(
            f"  {kind['count']:,} {kind['action']} ({kind['kind']}), first {findings.where(kind)}"
        )
    if manifest["problems"]:
        table = "`oarlock preprocess` on these files" if scratch else output / PROBLEMS_FILE
        progress.say(f"  For every problem, see {table}")
    for warning in result.warnings:
        progress.say(f"  Warning: {warning}")
    return result
