"""Figures from the literature. They never share a table with measured ones."""

from diki.bench.report.tables import Table

_ZSCL = "ZSCL's results notebook; torchvision's splits"
_DPW = "the DPW paper (arXiv 2604.18075); CoOp's splits"

PUBLISHED = Table(
    "Published figures for the full MTIL with CLIP ViT-B/16, as Transfer / Avg / Last. "
    "They do not compare with other protocols or backbones.",
    ["Method", "Order I", "Order II", "Source"],
    [
        ["Zero-shot", "69.4 / 65.3 / 65.3", "65.4 / 65.3 / 65.3", _ZSCL],
        ["Continual fine-tuning", "44.6 / 55.9 / 77.3", "46.6 / 56.2 / 67.4", _ZSCL],
        ["LwF", "56.9 / 64.7 / 74.6", "53.2 / 62.2 / 71.9", _ZSCL],
        ["iCaRL", "50.4 / 65.7 / 80.1", "50.9 / 56.9 / 71.6", _ZSCL],
        ["LwF-VR", "57.2 / 65.1 / 76.6", "53.1 / 60.6 / 68.3", _ZSCL],
        ["WiSE-FT", "52.3 / 60.7 / 77.7", "51.0 / 61.5 / 72.2", _ZSCL],
        ["ZSCL*", "62.2 / 72.6 / 84.5", "59.8 / 71.8 / 83.3", _ZSCL],
        ["ZSCL", "68.1 / 75.4 / 83.6", "64.2 / 74.5 / 83.4", _ZSCL],
        ["DIKI", "68.7 / 76.3 / 85.1", "64.4 / 74.5 / 85.5", _DPW],
        ["DPW", "70.4 / 79.3 / 88.3", "65.7 / 76.4 / 88.1", _DPW],
    ],
)
