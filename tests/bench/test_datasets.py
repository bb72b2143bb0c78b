"""The 11 datasets: the real lists where they are at hand, and small copies in each real format."""

import json
import os
import pickle
import shutil
import struct
from dataclasses import replace

import numpy as np
import pytest
import tiny
from scipy.io import savemat

from diki import DikiError
from diki.bench.datasets.catalogue import CATALOGUE
from diki.bench.datasets.mtil import read_mtil
from diki.bench.datasets.tasks import load_tasks
from diki.bench.protocol import load_protocol

PICTURE = tiny.picture((1, 2, 3), 0)


def put(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        PICTURE.save(folder / name, "JPEG")


def write(file, lines):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(f"{line}\n" for line in lines))


def read(name, root):
    """The splits, once it is checked that their files exist and that no two share an image."""
    splits, differences = read_mtil(name, root, 42)
    images = [image for part in splits for image in part.images]
    assert all(image.is_file() for image in images if isinstance(image, os.PathLike))
    names = {image.tobytes() if isinstance(image, np.ndarray) else image for image in images}
    assert len(names) == len(images)
    assert any("classes, not" in difference for difference in differences)
    return splits


@tiny.needs_shared
def test_the_real_lists_give_the_published_counts_and_names():
    caltech, differences = read_mtil("caltech101", tiny.SHARED / "layouts", 42)
    assert ([len(part) for part in caltech], differences) == ([4128, 1649, 2465], [])
    assert caltech.train.classes[:4] == ("face", "leopard", "motorbike", "accordion")
    aircraft, differences = read_mtil("aircraft", tiny.SHARED / "layouts", 42)
    assert ([len(part) for part in aircraft], differences) == ([3334, 3333, 3333], [])
    assert "Cessna 172" in aircraft.train.classes


@tiny.needs_shared
def test_data_names_the_images_that_the_real_lists_miss(cli):
    run = cli("bench", "data", "mtil", "--data", tiny.SHARED / "layouts")
    assert "caltech101: 8,242 listed images are missing" in run.out
    assert "aircraft: 10,000 listed images are missing" in run.out


def test_data_lists_everything_that_is_missing_with_its_path_and_source(cli, tmp_path):
    run = cli("bench", "data", "mtil", "--data", tmp_path)
    assert run.code == 1
    for dataset in CATALOGUE.values():
        assert str(tmp_path / dataset.folder) in run.out and dataset.source in run.out
    run = cli("bench", "run", "mtil", "--method", "diki", "--data", tmp_path, "--out", tmp_path)
    assert "The data of mtil is incomplete" in run.err  # and not that CLIP cannot be loaded


@pytest.mark.parametrize("name", [name for name, each in CATALOGUE.items() if each.split_file])
def test_a_split_file_fixes_labels_and_names(tmp_path, name):
    dataset = CATALOGUE[name]
    parts = {
        part: [[f"Z/{part}.jpg", 0, "zebra"], [f"a/{part}.jpg", 1, "apple_pie"]]
        for part in ("train", "val", "test")
    }
    put(tmp_path / dataset.folder / dataset.images, [r[0] for p in parts.values() for r in p])
    (tmp_path / dataset.folder / dataset.split_file).write_text(json.dumps(parts))
    splits = read(name, tmp_path)
    assert splits.test.prompts("{}") == ["zebra", "apple pie"]
    assert [path.parts[-2:] for path in splits.val.images] == [("Z", "val.jpg"), ("a", "val.jpg")]


def test_aircraft(tmp_path):
    folder = tmp_path / "fgvc_aircraft"
    write(folder / "variants.txt", ["DC-3", "Cessna 172"])
    for n, part in enumerate(("train", "val", "test")):
        write(folder / f"images_variant_{part}.txt", [f"0{n}1 Cessna 172", f"0{n}2 DC-3"])
        put(folder / "images", [f"0{n}1.jpg", f"0{n}2.jpg"])
    assert read("aircraft", tmp_path).test.targets == [1, 0]


@pytest.mark.parametrize("protocol", [2, 4])
def test_cifar100(tmp_path, protocol):
    (folder := tmp_path / "cifar100").mkdir()
    planes = np.random.default_rng(0).integers(256, size=(24, 3072), dtype=np.uint8)
    for name, content in {
        "meta": {"fine_label_names": ["apple", "aquarium_fish"]},
        "train": {"data": planes[:20], "fine_labels": [0, 1] * 10},
        "test": {"data": planes[20:], "fine_labels": [1, 1, 0, 0]},
    }.items():
        (folder / name).write_bytes(pickle.dumps(content, protocol))
    splits = read("cifar100", tmp_path)
    assert [len(part) for part in splits] == [16, 4, 4]
    assert splits.test.images[0][1, 2].tolist() == planes[20, [34, 1058, 2082]].tolist()


def test_cifars_pickle_cannot_run_code(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "cifar100").mkdir()
    (tmp_path / "cifar100/meta").write_bytes(pickle.dumps(Maker()))
    with pytest.raises(DikiError, match="asks to run"):
        read_mtil("cifar100", tmp_path, 42)
    assert not (tmp_path / "made").exists()


def test_mnist(tmp_path):
    (folder := tmp_path / "mnist").mkdir()
    for name, count in (("train", 50), ("t10k", 10)):
        pixels = np.random.default_rng(count).bytes(count * 784)
        header = struct.pack(">4I", 2051, count, 28, 28)
        (folder / f"{name}-images-idx3-ubyte").write_bytes(header + pixels)
        labels = struct.pack(">2I", 2049, count) + bytes(n % 10 for n in range(count))
        (folder / f"{name}-labels-idx1-ubyte").write_bytes(labels)
    splits, _ = read_mtil("mnist", tmp_path, 42)
    assert [len(part) for part in splits] == [40, 10, 10]
    assert (splits.test.classes[7], splits.test.images[0].tobytes()) == ("7 - seven", pixels[:784])
    assert not {i.tobytes() for i in splits.train.images} & {i.tobytes() for i in splits.val.images}


@pytest.mark.parametrize(
    ("name", "folders", "classes"),
    [
        ("caltech101", "airplanes Faces Faces_easy BACKGROUND_Google", ("face", "airplane")),
        ("eurosat", "SeaLake Forest", ("Forest", "Sea or Lake")),
        ("dtd", "banded zigzagged", ("banded", "zigzagged")),
        ("food", "apple_pie waffles", ("apple_pie", "waffles")),
    ],
)
def test_class_folders_without_a_split_file(tmp_path, name, folders, classes):
    root = tmp_path / CATALOGUE[name].folder / CATALOGUE[name].images
    put(root, [f"{folder}/{n}.jpg" for folder in folders.split() for n in range(10)])
    splits = read(name, tmp_path)
    assert (splits.train.classes, [len(part) for part in splits]) == (classes, [10, 4, 6])


def test_flowers_without_a_split_file(tmp_path):
    put(folder := tmp_path / "oxford_flowers", [f"jpg/image_{n:05}.jpg" for n in range(1, 21)])
    savemat(folder / "imagelabels.mat", {"labels": np.array([[2] * 10 + [1] * 10], np.uint8)})
    (folder / "cat_to_name.json").write_text('{"2": "lotus", "1": "pink primrose"}')
    train = read("flowers", tmp_path).train
    assert train.classes[train.targets[0]] == "lotus"


def test_pets_without_a_split_file(tmp_path):
    folder = tmp_path / "oxford_pets"
    for name, numbers in (("trainval", range(5)), ("test", [9])):
        rows = [(f"{b}_{n}", k) for k, b in ((1, "Abyssinian"), (2, "shiba_inu")) for n in numbers]
        write(folder / f"annotations/{name}.txt", [f"{stem} {k} 1 1" for stem, k in rows])
        put(folder, [f"images/{stem}.jpg" for stem, _ in rows])
    assert read("pets", tmp_path).train.classes == ("abyssinian", "shiba_inu")


def test_cars_without_a_split_file(tmp_path):
    folder = tmp_path / "stanford_cars"
    put(folder, [f"cars_{part}/{n}.jpg" for part in ("train", "test") for n in range(10)])
    (folder / "devkit").mkdir()
    names = np.array([["Acura TL Sedan 2012", "BMW M3 Coupe 2010"]], object)
    savemat(folder / "devkit/cars_meta.mat", {"class_names": names})
    rows = np.array([(1 + n % 2, f"{n}.jpg") for n in range(10)], [("class", "O"), ("fname", "O")])
    for listing in ("devkit/cars_train_annos.mat", "cars_test_annos_withlabels.mat"):
        savemat(folder / listing, {"annotations": rows})
    test = read("cars", tmp_path).test
    assert test.classes[test.targets[1]] == "2010 BMW M3 Coupe"


def test_sun397_without_a_split_file(tmp_path):
    folder, classes = tmp_path / "sun397", ["/a/abbey", "/c/church/indoor"]
    write(folder / "ClassName.txt", classes)
    for listing, numbers in (("Training_01.txt", range(5)), ("Testing_01.txt", [9])):
        write(folder / listing, paths := [f"{name}/{n}.jpg" for name in classes for n in numbers])
        put(folder, [f"SUN397{path}" for path in paths])
    assert read("sun397", tmp_path).train.classes == ("abbey", "indoor church")


def test_a_task_may_be_a_hugging_face_dataset_and_the_result_says_so(tmp_path):
    import datasets

    pairs = tiny.pairs("plants", 5)
    columns = {"img": [image for image, _ in pairs], "kind": [name for _, name in pairs]}
    part = datasets.Dataset.from_dict(columns).class_encode_column("kind")
    datasets.DatasetDict(train=part, test=part.select([0, 9])).save_to_disk(tmp_path / "copy")
    text = 'tasks = [{ name = "cars", hub = "copy", rename = { lime = "Lime" } }]'
    (tmp_path / "own.toml").write_text(text)
    (task,) = load_tasks(load_protocol(str(tmp_path / "own.toml")), tmp_path)
    assert (task.train.classes, len(task.test)) == (("Lime", "moss"), 2)
    assert task.template.endswith("a type of car.") and task.differences


def test_a_class_incremental_protocol_deals_the_classes_into_tasks(data, tmp_path):
    for domain in ("warm", "cold"):
        shutil.copytree(data / domain, tmp_path / "all", dirs_exist_ok=True)
    (tmp_path / "own.toml").write_text('parts = 3\ntasks = [{ name = "a", data = "all" }]')
    tasks = load_tasks(load_protocol(str(tmp_path / "own.toml")), tmp_path)
    assert [len(task.test) for task in tasks] == [10, 10, 10]
    assert len({name for task in tasks for name in task.train.classes}) == 6


@tiny.needs_shared
@pytest.mark.parametrize(
    ("name", "tasks"),
    [("mini", 12), ("hard", 6), ("interference", 14), ("micro", 3), ("cil-small", 10)],
)
def test_the_small_protocols_find_their_data(name, tasks):
    assert len(load_tasks(load_protocol(name), tiny.SHARED)) == tasks


def test_a_web_page_in_place_of_a_split_file_is_named(tmp_path):
    file = tmp_path / "caltech-101/split_zhou_Caltech101.json"
    write(file, ["<!DOCTYPE html><html>quota</html>"])
    with pytest.raises(DikiError, match=rf"{file.name} is not JSON \(it is an HTML page"):
        read_mtil("caltech101", tmp_path, 42)


def test_x_tail_writes_class_names_as_rail_does(tmp_path):
    for part, count in (("train", 10), ("t10k", 10)):
        (tmp_path / "mnist").mkdir(exist_ok=True)
        images = struct.pack(">4I", 0x803, count, 1, 1) + bytes(count)
        labels = struct.pack(">2I", 0x801, count) + bytes(range(count))
        (tmp_path / f"mnist/{part}-images-idx3-ubyte").write_bytes(images)
        (tmp_path / f"mnist/{part}-labels-idx1-ubyte").write_bytes(labels)
    put(
        tmp_path / "eurosat/2750", [f"{c}/{n}.jpg" for c in ("Forest", "SeaLake") for n in range(9)]
    )
    protocol = load_protocol("x-tail")
    specs = [spec for spec in protocol.tasks if spec.name in ("eurosat", "mnist")]
    eurosat, mnist = load_tasks(replace(protocol, tasks=specs), tmp_path)
    assert eurosat.train.prompts(eurosat.template)[0] == "a photo of a Forest satellite location."
    assert mnist.train.prompts(mnist.template)[0] == 'a photo of a number: "0 - zero".'
    assert not protocol.share_classes
