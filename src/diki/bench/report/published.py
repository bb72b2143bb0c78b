"""Figures from the literature, for the full MTIL with CLIP ViT-B/16."""

from typing import NamedTuple

from diki.bench.report.tables import Table

_ZSCL = "ZSCL's results notebook; torchvision's splits"
_DPW = "the DPW paper (arXiv 2604.18075); CoOp's splits"
ORDERS = ("mtil", "mtil-2")  # the protocols of orders I and II


class Published(NamedTuple):
    by_order: tuple[str, str]  # each as Transfer / Avg / Last
    source: str


FIGURES = {
    "Zero-shot": Published(("69.4 / 65.3 / 65.3", "65.4 / 65.3 / 65.3"), _ZSCL),
    "Continual fine-tuning": Published(("44.6 / 55.9 / 77.3", "46.6 / 56.2 / 67.4"), _ZSCL),
    "LwF": Published(("56.9 / 64.7 / 74.6", "53.2 / 62.2 / 71.9"), _ZSCL),
    "iCaRL": Published(("50.4 / 65.7 / 80.1", "50.9 / 56.9 / 71.6"), _ZSCL),
    "LwF-VR": Published(("57.2 / 65.1 / 76.6", "53.1 / 60.6 / 68.3"), _ZSCL),
    "WiSE-FT": Published(("52.3 / 60.7 / 77.7", "51.0 / 61.5 / 72.2"), _ZSCL),
    "ZSCL*": Published(("62.2 / 72.6 / 84.5", "59.8 / 71.8 / 83.3"), _ZSCL),
    "ZSCL": Published(("68.1 / 75.4 / 83.6", "64.2 / 74.5 / 83.4"), _ZSCL),
    "DIKI": Published(("68.7 / 76.3 / 85.1", "64.4 / 74.5 / 85.5"), _DPW),
    "DPW": Published(("70.4 / 79.3 / 88.3", "65.7 / 76.4 / 88.1"), _DPW),
}

PUBLISHED = Table(
    "Published figures for the full MTIL with CLIP ViT-B/16, as Transfer / Avg / Last. "
    "They do not compare with other protocols or backbones.",
    ["Method", "Order I", "Order II", "Source"],
    [[name, *each.by_order, each.source] for name, each in FIGURES.items()],
)
