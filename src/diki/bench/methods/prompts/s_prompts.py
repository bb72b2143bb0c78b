"""S-Prompts (Wang et al., NeurIPS 2022)."""

import torch
from torch import Tensor

from diki.bench.methods.prompts.l2p import L2p
from diki.bench.methods.prompts.prompting import Prompts

_CENTRES = 5


class SPrompts(L2p):
    """Input tokens for each task, chosen by the nearest k-means centre."""

    def fit_router(self, embeddings: Tensor) -> dict[str, Tensor]:
        from sklearn.cluster import KMeans

        clusters = KMeans(min(_CENTRES, len(embeddings)), random_state=self.setup.seed % 2**32)
        return {"centres": torch.from_numpy(clusters.fit(embeddings.numpy()).cluster_centers_)}

    def affinity(self, saved: Prompts, embeddings: Tensor) -> Tensor:
        return -torch.cdist(embeddings, saved["router.centres"], p=1).amin(1)
