import pickle

import numpy as np
import pandas as pd
import pytest
import tiny
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score

from diki import DikiError
from diki.backbone.model import Backbone
from diki.sklearn import DikiClassifier

X, NAMES = map(list, zip(*tiny.pairs("warm"), strict=True))
NUMBERS = np.repeat([10, 2, 1], 10)  # as text they sort otherwise
ASKED = tiny.images("warm")


@pytest.fixture
def model(siglip):
    return DikiClassifier(siglip, **tiny.FP32)


def test_it_gives_a_banks_probabilities_in_the_order_of_its_classes(model, empty_bank):
    unnamed = dict.fromkeys(["1", "2", "10"], "")
    empty_bank.learn(
        list(zip(X, NUMBERS, strict=True)), task="t", method="ridge", descriptions=unnamed
    )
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
    with pytest.raises(DikiError, match=r"was learned on the backbone .* other weights"):
        model.fit(X, NAMES).set_params(backbone=clip).predict(ASKED)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (X[:2], ["cat", "Cat"], "differ only in case"),
        (X[:2], ["a"], "2 images"),
        (X[:2], [0.1, 0.7], "continuous"),
        (np.zeros((2, 5)), ["a", "b"], "5 columns"),
    ],
)
def test_wrong_input_is_a_value_error(model, images, labels, message):
    with pytest.raises(ValueError, match=message):
        model.fit(images, labels)


def test_a_number_is_no_prompt_so_the_numbering_of_classes_changes_nothing(model, monkeypatch):
    monkeypatch.setattr(Backbone, "encode_texts", lambda *_: pytest.fail("a prompt was read"))
    found = cross_val_predict(model, X, NAMES, cv=2, method="predict_proba")
    renumbered = cross_val_predict(model, X, np.repeat([7, 5, 6], 10), cv=2, method="predict_proba")
    assert found == pytest.approx(renumbered, abs=1e-4)
    first = clone(model).fit(X[:20], NUMBERS[:20])
    assert first.partial_fit(X[20:], NUMBERS[20:]).score(X, NUMBERS) == 1
    with pytest.raises(ValueError, match="needs the classes' names"):
        model.set_params(method="diki").fit(X, NUMBERS)


def test_one_class_is_not_given_to_every_image(model):
    with pytest.raises(ValueError, match="knows one class"):
        model.fit(X[:10], NAMES[:10]).predict(tiny.images("cold"))


def test_it_takes_opencvs_arrays(model):
    expected = model.fit(X, NAMES).predict_proba(ASKED)
    model.set_params(bgr=True).fit(np.stack(X)[..., ::-1], NAMES)
    assert model.predict_proba(ASKED) == pytest.approx(expected)
