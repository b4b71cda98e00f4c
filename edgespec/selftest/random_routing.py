"""Makes a random router as sparse as a trained one."""

import numpy as np

from edgespec.bundle.tensors import Floats


def shift_router(router: Floats, inputs: Floats, share: float) -> Floats:
    """Moves each row along the inputs' mean, until `share` of the inputs make its logit positive.

    The inputs must have a direction in common. How far each goes along it varies, and so does the
    number of experts that it chooses.
    """
    direction = inputs.mean(axis=0)
    along = np.maximum(inputs @ direction, 1e-6 * direction @ direction)
    # Every expert alike, so that none is always chosen.
    centred = router - np.outer(router @ direction / (direction @ direction), direction)
    shift = np.quantile(inputs @ centred.T / along[:, None], 1 - share)
    shifted: Floats = (centred - shift * direction).astype(np.float32)
    return shifted
