"""Scales and shifts the amount of each stain (Tellez et al. 2018). The slide's own stain colours stay."""

import cv2
import numpy as np

# The optical densities of haematoxylin, eosin and DAB (Ruifrok and Johnston 2001).
_STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]]).T
_UNMIX = np.linalg.inv(_STAINS)
_LOG_TRANSMISSION = np.log(np.maximum(np.arange(256), 1) / 255).astype(np.float32)


def jitter_stains(image: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    scale, shift = rng.uniform(-strength, strength, (2, 3))
    mixing = np.column_stack([_STAINS * (1 + scale) @ _UNMIX, _STAINS @ shift / 4])
    return cv2.convertScaleAbs(cv2.exp(cv2.transform(cv2.LUT(image, _LOG_TRANSMISSION), mixing)), alpha=255)
