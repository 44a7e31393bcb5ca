"""The baseline that needs no model."""

from studies import values

from router_core import Sample
from router_core.evaluation.lookup import lookup_answers
from router_core.evaluation.scorers.chrf import chrf


def rows(split, *pairs):
    return [Sample(question, answer, split=split) for question, answer in pairs]


def test_it_repeats_the_answer_of_the_most_similar_training_question():
    train = rows("train", ("Will it rain today?", "rain"), ("Wake me at six", "alarm"), ("播放音乐", "music"))
    held_out = rows("validation", ("wake me at seven", "alarm"))
    test = rows("test", ("请播放一首歌", "?"), ("wake me at seven", "?"), ("WILL IT RAIN", "?"))
    assert lookup_answers([*test, *held_out, *train], chrf) == ["music", "alarm", "rain"]


def test_it_repeats_the_question_if_that_scores_higher_on_the_validation_rows():
    train = rows("train", ("he go home", "He goes home."), ("she like tea", "She likes tea."))
    held_out = rows("validation", ("the train leave soon", "The train leaves soon."))
    test = rows("test", ("she like coffee", "She likes tea."))
    assert lookup_answers([*train, *held_out, *test], chrf) == ["she like coffee"]
    assert lookup_answers([*train, *test], chrf) == ["She likes tea."]
    assert lookup_answers(test, chrf) == ["she like coffee"]


def test_train_scores_it_on_every_test_row_without_being_asked(shared):
    learned = "answer IN (SELECT answer FROM samples WHERE split = 'train')"
    found = values(shared / "workspace", f"SELECT {learned} FROM answers WHERE system = 'lookup'")
    tested = values(shared / "workspace", "SELECT true FROM samples WHERE split = 'test'")
    assert tested and found == tested
