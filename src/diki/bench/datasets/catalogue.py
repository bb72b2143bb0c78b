"""The 11 MTIL datasets in the layout of CoOp (Zhou et al.), which DIKI's code reads."""

from dataclasses import dataclass

from diki.data.labels import DEFAULT_TEMPLATE

SPLIT_FILES = "https://github.com/KaiyangZhou/CoOp/blob/main/DATASETS.md"
_VGG = "https://www.robots.ox.ac.uk/~vgg/data"


@dataclass(frozen=True)
class Dataset:
    folder: str
    images: str  # where the paths in its lists start
    split_file: str | None
    classes: int
    sizes: tuple[int, int, int]  # training, validation, test
    template: str
    source: str


def _kind_of(thing: str) -> str:
    return f"a photo of a {{}}, a type of {thing}."


CATALOGUE = {
    "aircraft": Dataset(
        "fgvc_aircraft", "images", None, 100, (3334, 3333, 3333), _kind_of("aircraft"),
        f"the data/ folder of {_VGG}/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz",
    ),
    "caltech101": Dataset(
        "caltech-101", "101_ObjectCategories", "split_zhou_Caltech101.json", 100,
        (4128, 1649, 2465), DEFAULT_TEMPLATE, "Caltech 101 at https://data.caltech.edu",
    ),
    "cifar100": Dataset(
        "cifar100", "", None, 100, (40000, 10000, 10000), DEFAULT_TEMPLATE,
        "the files train, test and meta of CIFAR-100's Python version",
    ),
    "dtd": Dataset(
        "dtd", "images", "split_zhou_DescribableTextures.json", 47, (2820, 1128, 1692),
        "a photo of a {} texture.", f"{_VGG}/dtd/download/dtd-r1.0.1.tar.gz",
    ),
    "eurosat": Dataset(
        "eurosat", "2750", "split_zhou_EuroSAT.json", 10, (13500, 5400, 8100),
        "a centered satellite photo of {}.", "http://madm.dfki.de/files/sentinel/EuroSAT.zip",
    ),
    "flowers": Dataset(
        "oxford_flowers", "jpg", "split_zhou_OxfordFlowers.json", 102, (4093, 1633, 2463),
        _kind_of("flower"), f"{_VGG}/flowers/102/102flowers.tgz",
    ),
    "food": Dataset(
        "food-101", "images", "split_zhou_Food101.json", 101, (50500, 20200, 30300),
        _kind_of("food"), "https://data.vision.ee.ethz.ch/cvl/datasets_extra/food-101/",
    ),
    "mnist": Dataset(
        "mnist", "", None, 10, (48000, 12000, 10000), 'a photo of the number: "{}".',
        "MNIST's four IDX files, unzipped",
    ),
    "pets": Dataset(
        "oxford_pets", "images", "split_zhou_OxfordPets.json", 37, (2944, 736, 3669),
        _kind_of("pet"), f"{_VGG}/pets/data/images.tar.gz",
    ),
    "cars": Dataset(
        "stanford_cars", "", "split_zhou_StanfordCars.json", 196, (6509, 1635, 8041),
        _kind_of("car"),
        'a copy (the original is offline), or use hub = "tanganke/stanford_cars"',
    ),
    "sun397": Dataset(
        "sun397", "SUN397", "split_zhou_SUN397.json", 397, (15880, 3970, 19850),
        DEFAULT_TEMPLATE, 'a copy (the original is offline), or use hub = "tanganke/sun397"',
    ),
}  # fmt: skip
