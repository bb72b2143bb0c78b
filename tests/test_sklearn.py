import pickle

import numpy as np
import pandas as pd
import pytest
import tiny
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score

from diki import DikiError
from diki.sklearn import DikiClassifier

X, NAMES = map(list, zip(*tiny.pairs("warm"), strict=True))
NUMBERS = np.repeat([10, 2, 1], 10)  # as text they sort otherwise
ASKED = tiny.images("warm")


@pytest.fixture
def model(siglip):
    return DikiClassifier(siglip, **tiny.FP32)


def test_it_gives_a_banks_probabilities_in_the_order_of_its_classes(model, empty_bank):
    empty_bank.learn(list(zip(X, NUMBERS, strict=True)), task="t", method="ridge")
    found = model.fit(X, NUMBERS).predict_proba(ASKED)
    assert found == pytest.approx(empty_bank.predict_proba(ASKED)[:, [0, 2, 1]], abs=1e-5)
    assert model.predict(ASKED).tolist() == [10] * 4 + [2] * 4 + [1] * 4


def test_whole_floats_are_the_classes_that_integers_are(model):
    model.fit(X[:20], NUMBERS[:20]).partial_fit(X[15:], NUMBERS[15:] * 1.0)
    assert model.predict(ASKED).tolist() == [10] * 4 + [2] * 4 + [1] * 4


def test_it_is_cross_validated_on_pictures_arrays_and_paths(model, data):
    files = sorted(data.glob("warm/train/*/*"))
    labels = [file.parent.name for file in files]
    frame = pd.DataFrame({"path": files})
    for given in ((X, NAMES), (np.stack(X), NUMBERS), (frame, labels), (frame.path, labels)):
        assert cross_val_score(model, *given, cv=2, error_score="raise").min() == 1
    grid = {"template": ["{}", "a {} thing"]}
    assert GridSearchCV(model, grid, cv=2, scoring="neg_log_loss").fit(X, NAMES).best_score_ > -0.3


@pytest.mark.parametrize("method", ["ridge", "diki-plus", "diki"])
def test_it_survives_pickling_and_cloning(model, method):
    expected = model.set_params(method=method).fit(X, NAMES).predict_proba(ASKED)
    assert pickle.loads(pickle.dumps(model)).predict_proba(ASKED) == pytest.approx(expected)
    assert clone(model).get_params() == model.get_params()
    with pytest.raises(NotFittedError):
        clone(model).predict(ASKED)


def test_fitting_in_parts_gives_the_fit_at_once(model):
    parts = clone(model).partial_fit(X[:1], NUMBERS[:1], classes=[1, 2, 10])
    assert parts.predict_proba(ASKED[:1]).tolist() == [[0, 0, 1]]
    parts = pickle.loads(pickle.dumps(parts.partial_fit(X[1:15], NUMBERS[1:15])))
    found = parts.partial_fit(X[15:], NUMBERS[15:]).predict_proba(ASKED)
    assert found == pytest.approx(model.fit(X, NUMBERS).predict_proba(ASKED), abs=1e-2)


def test_another_backbone_is_refused(model, clip):
    with pytest.raises(DikiError, match="This classifier"):
        model.fit(X, NAMES).set_params(backbone=clip).predict(ASKED)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (X[:2], ["a", "A"], "differ only in case"),
        (X[:2], ["a"], "2 images"),
        (X[:2], [0.1, 0.7], "continuous"),
        (np.zeros((2, 5)), ["a", "b"], "5 columns"),
    ],
)
def test_wrong_input_is_a_value_error(model, images, labels, message):
    with pytest.raises(ValueError, match=message):
        model.fit(images, labels)
