import hashlib
import random
import re

import numpy as np
import pytest
import yaml

from recall import RecallError
from recall.recipes.pretrain.episodes import UNKNOWN, Style, make_episode, word_fragments
from recall.recipes.resurface.pairs import PairOrder
from recall.recipes.resurface.settings import OrderSettings
from recall.tasks.benchmark import FORMS, Split, case_ids, is_correct, make_cases
from recall.tasks.encoding import encode_cases
from tests.helpers import ROOT


def conf(name):
    return yaml.safe_load((ROOT / "conf" / name).read_text())


SPLITS = {name: Split(**split) for name, split in conf("data/default.yaml")["cases"].items()}
IDS = case_ids("train", [16, 64], 256)


def order(before=None, seed=0, ranks=1, pairs=1):
    settings = OrderSettings(**conf("training/published.yaml")["order"] | {"pairs": pairs})
    return PairOrder(settings, seed, ranks, len(IDS), IDS.__getitem__, 448, 2048, before or {})


def entries(order, updates):
    return [entry for update in range(updates) for entry in order.entries(update)]


def test_the_published_orders():
    first = entries(order(), 1536)
    assert [entry.case for entry in first[:6]] == [159, 6, 719, 218, 166, 1326]
    assert [entry.window for entry in first[:5]] == [324, 28, 27, 322, 58]
    assert [first[j].start for j in (447, 448, 896, 1344)] == [0, 512, 1024, 1536]
    more = order(order().totals(1536))
    cases = np.array([entry.case for entry in entries(more, 3072)], "<i8")
    assert hashlib.sha256(cases).hexdigest() == "87b7fdd04df500e478cf3f8b28a127561bf83e9660655958026444c6d086656d"
    assert more.describe(0) == {"case_id": "resurface-train-n16-t2-s143", "prose_window": 323, "prose_start": 1536}
    assert more.totals(3072) == {"pairs": 4608, "passes": 3}


def test_several_pairs_take_consecutive_entries():
    assert entries(order(ranks=2, pairs=3), 300) == entries(order(), 1800)


def test_another_seed_gives_other_permutations():
    cases = [[entry.case for entry in entries(order(seed=seed), 1536)] for seed in (0, 1, 2)]
    assert len({tuple(each) for each in cases}) == 3
    assert sorted(cases[1]) == list(range(1536))


def test_the_first_cases_follow_the_specified_draws():
    rng = random.Random(2026092801)
    pool = [start + i for start in (681000, 781000, 881000, 981000) for i in range(9000)]
    cases = make_cases("train", SPLITS["train"])
    for case in cases[:3]:
        keys, values, position = rng.sample(range(300000, 380000), 16), rng.sample(pool, 16), rng.randrange(16)
        records = "\n".join(f"{k}: {v}" for k, v in zip(keys, values, strict=True))
        assert case.prompt == f"Key-value records:\n{records}\n\nLookup the value for key {keys[position]}.\nValue:"
        assert case.answer == str(values[position])
    assert [case.id for case in cases] == IDS


@pytest.mark.parametrize(("name", "key_base", "value_base"), [("dev", 190000, 690000), ("confirm", 490000, 990000)])
def test_evaluation_cases_sweep_the_positions_and_have_twins(name, key_base, value_base):
    cases = make_cases(name, SPLITS[name])
    assert len(cases) == 768
    for case, twin in zip(cases[::2], cases[1::2], strict=True):
        count, sample = map(int, re.fullmatch(rf"resurface-{name}-n(\d+)-t\d-s(\d+)", case.id).groups())
        numbers, at = re.findall(r"\d{6}", case.prompt), 2 * (sample * (count - 1) // 63)
        assert (len(numbers), numbers[at], numbers[at + 1]) == (2 * count + 1, numbers[-1], case.answer)
        numbers[at : at + 2] = str(key_base + sample), str(value_base + sample)
        assert (twin.id, re.findall(r"\d{6}", twin.prompt)) == (f"{case.id}-removed", numbers)
        assert case.answer not in twin.prompt
    assert re.fullmatch(
        r"(Key \d+ has value \d+\.\n){16}\nQuestion: What is the value of key \d+\?\nAnswer:", cases[128].prompt
    )
    assert re.fullmatch(r"Dictionary:\n(\d+ -> \d+\n){16}\nReturn the stored value\.\n\d+ ->", cases[256].prompt)
    few = make_cases(name, SPLITS[name], samples=2)
    assert len(few) == 24
    assert set(few) < set(cases)


@pytest.mark.parametrize(
    ("output", "correct"),
    [
        (" 691234\n", True),
        ("is 12 or 691234.", True),
        ("1234567 691234", True),
        (" 6912345", False),
        ("111111 691234", False),
        ("", False),
    ],
)
def test_scoring(output, correct):
    assert is_correct(output, "691234") is correct


@pytest.mark.parametrize(
    "changes", [{"keys": (5, 90)}, {"keys": (600000, 610000)}, {"keys": (100000, 100010)}, {"records": [4, 4]}]
)
def test_impossible_splits_are_refused(changes):
    with pytest.raises(RecallError, match=r"bands|twice"):
        Split.parse(SPLITS["dev"].plain() | changes, "dev")


def test_only_the_answer_is_scored_and_a_merging_tokenizer_is_refused(base, monkeypatch):
    cases, tokenizer = make_cases("train", SPLITS["train"], samples=1), base.tokenizer
    for case, example in zip(cases, encode_cases(cases, base), strict=True):
        assert tokenizer.decode(example.tokens[example.prompt_length :].tolist()) == f" {case.answer}"
    monkeypatch.setattr(tokenizer, "encode_all", lambda texts: [[1, 2], [1, 3, 4]])
    with pytest.raises(RecallError, match="merges the end of the prompt"):
        encode_cases(cases, base)


def test_pretraining_episodes_are_right_and_never_show_the_benchmark(tokenizer):
    style, fragments = Style(**conf("pretrain/default.yaml")["mixture"]["style"]), word_fragments(tokenizer)
    records = "|".join(re.escape(record).replace(r"\{k\}", r"\d+").replace(r"\{v\}", r"\d+") for record, _ in FORMS)
    for seed in range(3000):
        episode = make_episode(random.Random(seed), fragments, 3, style)
        numbers = re.findall(r"\d{6}", episode.text)
        table = dict(zip(numbers[:6:2], numbers[1:6:2], strict=True))
        asked = [re.findall(r"\d{6}", episode.text[:start])[-1] for start, _ in episode.answers]
        assert [episode.text[a + 1 : b - 1] for a, b in episode.answers] == [table.get(key, UNKNOWN) for key in asked]
        assert not re.search(rf"^({records})\n({records})$", episode.text, re.MULTILINE)
        assert not re.search("Key-value|Lookup|Question|Dictionary", episode.text)
