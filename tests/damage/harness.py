"""Damaging a copy of some files in many seeded ways, and holding a reader to a value or a `RecallError`.

`RECALL_DAMAGE=20 pytest tests/damage` tries twenty times as many cases.
"""

import json
import os
import random
import resource
import shutil
import signal
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
from safetensors import safe_open
from safetensors.torch import save

from recall.errors import RecallError
from recall.provenance.hashing import data_sha256, file_sha256, tensors_sha256

SCALE = int(os.environ.get("RECALL_DAMAGE", "1"))
MOST_BYTES, MOST_SECONDS = 2**30, 10  # of new memory and of processor time, for files of some kilobytes

_DEEP = json.loads("[" * 300 + "]" * 300)
_ANY = [None, True, False, 0, -1, 0.5, "", "x", [], {}, [None], [[]], {"x": {}}, _DEEP, float("nan"), float("inf")]
_NUMBERS = [0, 1, -1, 3, 1000, 10**6, 2**31, 2**40, 2**63, 10**400, 0.5, 1e308, -1e308, 1e-320]
_TEXTS = ["", " ", "x", "0", "..", ".", "/", "../x", "a/b", "\0", "\ud800", "x" * 5000, "{{", "\n"]
_PIECES = [b"\0", b"\xff" * 8, b"\xff\xff\xff\x7f", b"9" * 5000, b"[" * 50_000, b'{"a":' * 20_000, b"\\ud800"]
_PIECES += [bytes([byte]) for byte in b"\n\r\t,;\"'{}[]-9"]
_MANIFESTS = ("manifest.json", "scores.json", "targets.json", "gpt.json", "stage.json", "report.json")


def raw(path, rng):
    """Flips, cuts, drops, inserts, overwrites or repeats bytes. Headers and footers get more than their share."""
    data = path.read_bytes()
    at = rng.randrange(min(len(data), rng.choice([16, 256, 4096, len(data), len(data)])))
    at = len(data) - 1 - at if rng.random() < 0.3 else at
    piece, span = rng.choice(_PIECES), rng.choice([1, 2, 8, 100])
    flipped = ("flipped", bytes([data[at] ^ 1 << rng.randrange(8)]), 1)
    others = [("cut", b"", len(data)), ("dropped", b"", span), ("repeated", data[at : at + span], 0)]
    how, new, gone = rng.choice([*[flipped] * 3, *others, ("inserted", piece, 0), ("overwritten", piece, len(piece))])
    path.write_bytes(data[:at] + new + data[at + gone :])
    return f"{how} at byte {at}: {new!r:.30}"


def edit(value, rng):
    """Replaces, drops, renames or repeats one part of a list or a mapping, in place."""
    trail = []
    while value:
        trail.append(key := rng.choice(list(value) if isinstance(value, dict) else range(len(value))))
        if not (isinstance(old := value[key], dict | list) and old and rng.random() < 0.85):
            break
        value = old
    if (chance := rng.random()) < 0.15:
        del value[key]
        return f"{trail} dropped"
    if chance < 0.2 and isinstance(value, dict):
        value[name := rng.choice(_TEXTS)] = value.pop(key) if chance < 0.175 else old
        return f"{trail} also or instead named {name!r:.30}"
    if chance < 0.2:
        value.append(old)
        return f"{trail} repeated"
    alike = _TEXTS if isinstance(old, str) else _NUMBERS if isinstance(old, int | float) else _ANY
    value[key] = rng.choice(rng.choice([alike, _ANY]))
    return f"{trail} = {value[key]!r:.30}"


def _sealed(document):
    return json.dumps(document | {"seal": data_sha256({key: x for key, x in document.items() if key != "seal"})})


def edit_tensors(tensors, rng):
    """Drops or renames a tensor, or gives it another type, shape or content."""
    x = tensors.pop(name := rng.choice(sorted(tensors)))
    noise = torch.tensor(list(rng.randbytes(x.nbytes)), dtype=torch.uint8)
    limits = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
    dtype = rng.choice([torch.bool, torch.int8, torch.int64, torch.float16, torch.float64, torch.float8_e5m2])
    changes = {
        "dropped": {},
        "renamed": {name + "x": x},
        f"as {dtype}": {name: x.to(dtype)},
        "a scalar": {name: x.flatten()[0]},
        "an axis more": {name: x[None]},
        "empty": {name: x.new_zeros(rng.choice([0, 2**40]), 0)},
        "doubled": {name: torch.cat([torch.atleast_1d(x)] * 2, dim=rng.randrange(max(x.ndim, 1)))},
        "noise": {name: noise.view(x.dtype).view(x.shape)},
        "largest": {name: torch.full_like(x, limits.max)},
        "smallest": {name: torch.full_like(x, limits.min)},
    }
    how = rng.choice(list(changes))
    tensors |= {key: each.clone() for key, each in changes[how].items()}
    return f"{name}: {how}"


def resealed(path, rng):
    """Leaves the file well-formed with one wrong part, and makes every seal and hash that covers it right again."""
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            tensors, header = {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata()  # noqa: SIM118
        document = json.loads((header or {}).get("recall", "{}"))
        if document and rng.random() < (0.2 if "tensors" in document else 0.7):
            how = edit(document, rng)
        else:
            how = edit_tensors(tensors, rng)
            document |= dict.fromkeys(document.keys() & {"tensors", "tensors_sha256"}, tensors_sha256(tensors))
        path.write_bytes(save(tensors, {"recall": _sealed(document)} if document else header))
    elif path.suffix == ".jsonl":
        how = edit(rows := list(map(json.loads, path.read_bytes().splitlines())), rng)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        how = edit(document := json.loads(path.read_bytes()), rng)
        path.write_text(_sealed(document) if "seal" in document else json.dumps(document))
    for above in (folder / name for folder in path.parents[:-1] for name in _MANIFESTS):
        if above != path and above.exists():
            manifest = json.loads(above.read_bytes())
            manifest["files"] = {name: file_sha256(above.parent / name) for name in manifest["files"]}
            above.write_text(_sealed(manifest))
    return how


def _mappings_of_tensors(value):
    if isinstance(value, dict):
        if any(isinstance(x, torch.Tensor) for x in value.values()):
            yield value
        for each in value.values():
            yield from _mappings_of_tensors(each)


def repickled(path, rng):
    """Is `resealed` for a torch file, in which a tensor may also have no values, or claim more than are stored."""
    stored, chance = torch.load(path), rng.random()
    place = rng.choice(list(_mappings_of_tensors(stored)))
    name = rng.choice([key for key, x in place.items() if isinstance(x, torch.Tensor)])
    if chance < 0.25:
        odd = [place[name].to("meta"), place[name].to_sparse(), place[name].new_zeros(1).expand(2**20, 2**20)]
        place[name], how = rng.choice(odd), f"{name}: no plain tensor"
    elif chance < 0.3:
        place[7], how = place.pop(name), "a name that is no text"
    elif chance < 0.5:
        how = edit_tensors(one := {name: place.pop(name)}, rng)
        place |= one
    else:
        how = edit(stored, rng)
    torch.save(stored, path)
    return how


class Hang(BaseException):
    pass


def _hang(*_):
    raise Hang


@contextmanager
def limits():
    before, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGPROF, _hang)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MOST_BYTES, before[1]))
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, before)


def _out_of_memory(error):
    """A reader that turns any failure into a message has still tried to allocate."""
    found = isinstance(error, MemoryError) or "allocate memory" in str(error)
    return found or (error.__context__ is not None and _out_of_memory(error.__context__))


def _fault(read, folder, expected):
    """Returns what went wrong, or None."""
    try:
        with limits():
            found = read(folder)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        if isinstance(error, RecallError) and not _out_of_memory(error):
            return None
        frames = traceback.extract_tb(error.__traceback__)
        ours = [frame for frame in frames if "/recall/" in frame.filename] or frames
        kind = "a large allocation" if _out_of_memory(error) else type(error).__name__
        return f"{kind} at {ours[-1].filename.rpartition('/recall/')[2]}:{ours[-1].lineno}", f"{error!s:.150}"
    return None if expected is None or found == expected else ("another value", f"{found!r:.150}")


def survives(source, pattern, damage, read, cases, exact=False):
    """Each case damages one file that matches `pattern` in a copy of the folder `source`, and reads the copy.

    With `exact`, a value must be that of the whole files. Only a format with a checksum can promise that.
    """
    copy, faults = Path("damaged"), {}
    names = sorted(path.relative_to(source) for path in source.glob(pattern) if path.is_file())

    def copied():
        shutil.rmtree(copy, ignore_errors=True)
        return shutil.copytree(source, copy, symlinks=True)

    whole = read(copied())
    assert whole is not None or not exact
    for case in range(cases * SCALE):
        rng = random.Random(f"{pattern} {case}")
        name = rng.choice(names)
        how = damage(copied() / name, rng)
        if fault := _fault(read, copy, whole if exact else None):
            faults.setdefault(fault[0], []).append(f"case {case}, {name}, {how}: {fault[1]}")
            if fault[0].startswith(Hang.__name__):
                break
    lines = [f"{kind} ({len(each)}): {each[0]}" for kind, each in faults.items()]
    assert not faults, "\n".join(ascii(line) for line in lines)
