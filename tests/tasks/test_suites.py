import re

import pytest
import torch
import yaml

from recall import RecallError
from recall.tasks.benchmark import FORMS, FreshCases, Split, is_correct, make_cases
from recall.tasks.own_cases import FileReader, own_cases
from recall.tasks.suites import UNSEEN_FORMS, distance_cases, unseen_form_cases
from tests.helpers import ROOT, prose

SPLITS = {
    name: Split(**x) for name, x in yaml.safe_load((ROOT / "conf/data/default.yaml").read_text())["cases"].items()
}


def answerable(case):
    """The question's key stands on one line with the answer."""
    key = re.findall(r"\d{6}", case.prompt)[-1]
    return sum(key in line and case.answer in line for line in case.prompt.split("\n")) == 1


def test_unseen_forms_are_new_and_answerable():
    cases = unseen_form_cases("dev", SPLITS["dev"], 3)
    assert len({case.id for case in cases}) == 2 * 5 * 3
    assert all(map(answerable, cases))
    assert {part for form in FORMS for part in form}.isdisjoint(part for x in UNSEEN_FORMS.values() for part in x)


def test_a_distance_is_that_many_tokens_of_prose_before_the_same_question(tokenizer):
    tokens = torch.tensor(tokenizer.encode(prose(0, 60)))
    cases = distance_cases("dev", SPLITS["dev"], 2, [4096, 0], tokens, tokenizer)
    assert {case.prompt for case in cases[:6]} < {case.prompt for case in make_cases("dev", SPLITS["dev"])}
    for near, far in zip(cases[:6], cases[6:], strict=True):
        records, question = near.prompt.rsplit("\n\n", 1)
        assert (far.prompt.startswith(records), far.prompt.endswith(question), far.answer) == (True, True, near.answer)
        assert len(tokenizer.encode(far.prompt)) - len(tokenizer.encode(near.prompt)) == pytest.approx(4096, abs=6)


def test_fresh_cases_are_a_function_of_index_and_seed_within_the_training_bands():
    cases = list(map(FreshCases(SPLITS["train"], 0), range(50)))
    assert cases[::-1] == list(map(FreshCases(SPLITS["train"], 0), range(49, -1, -1)))
    assert len({case.prompt for case in [*cases, *map(FreshCases(SPLITS["train"], 1), range(50))]}) == 100
    assert all(map(answerable, cases))
    assert {number[0] for case in cases for number in re.findall(r"\d{6}", case.prompt)} == set("36789")


@pytest.mark.parametrize(
    ("output", "answer", "right"),
    [
        (" Paris, France", "Paris", True),
        ("Parisian", "Paris", False),
        ("not Paris", "Paris", False),
        (" 12.", "12", True),
        (" 12.5", "12", False),
        ("a+b (x)", "a+b", True),
        ("it is 123456", "123456", True),
    ],
)
def test_any_answer_can_be_judged(output, answer, right):
    assert is_correct(output, answer) == right


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "c.jsonl",
            '{"prompt": "a\\nb", "answer": 2.50, "id": null}\n{"Prompt": "c ", "answer": " 007", "group": "g"}',
        ),
        ("c.csv", '\ufeffMy cases\r\nANSWER;Prompt;group\r\n2.50;"a\r\nb";\r\n;;\r\n007;c;g\r\n'),
    ],
)
def test_own_cases_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    found = [(x.id, x.prompt, x.answer, x.groups["own"]) for x in own_cases(tmp_path / name, FileReader())]
    assert found == [("own-1", "a\nb", "2.50", "all"), ("own-2", "c", "007", "g")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt\na", "line 2: no 'answer' field"),
        ("prompt,answer\n", "holds no cases"),
        ("prompt,answer\na, ", "line 2: the answer is empty"),
        ("id,prompt,answer\n1,a,b\n1,c,d", "line 3: the id 1 is used twice"),
    ],
)
def test_bad_own_cases(tmp_path, text, message):
    (tmp_path / "c.csv").write_text(text)
    with pytest.raises(RecallError, match=message):
        own_cases(tmp_path / "c.csv", FileReader())
