"""Loading a backbone's weights from a directory, from the Hugging Face cache, or by download."""

from pathlib import Path

import numpy as np

from nin_keras.config.backbones import BACKBONE_WEIGHTS_FILE, BACKBONES, Backbone, identify_backbone, match_weights_file
from nin_keras.errors import NINError
from nin_keras.utils.console import log_message


def load_backbone_weights(name_or_directory: str) -> dict[str, np.ndarray]:
    """Return the tensors of the backbone's weights file by name, after checking the file's digest."""
    from safetensors.numpy import load_file

    backbone = identify_backbone(name_or_directory)
    if name_or_directory in BACKBONES:
        weights_path = _fetch_weights_file(backbone)
        match_weights_file(weights_path, [backbone])
    else:
        weights_path = Path(name_or_directory).expanduser() / BACKBONE_WEIGHTS_FILE
    return load_file(weights_path)


def _fetch_weights_file(backbone: Backbone) -> Path:
    import huggingface_hub as hub

    cached_path = hub.try_to_load_from_cache(backbone.repository, BACKBONE_WEIGHTS_FILE, revision=backbone.revision)
    if isinstance(cached_path, str):
        return Path(cached_path)
    log_message(f"Downloading {backbone.name} from {backbone.repository} on Hugging Face.")
    try:  # the library retries a timeout, a failed connection, and the statuses 429 and 5xx
        return Path(hub.hf_hub_download(backbone.repository, BACKBONE_WEIGHTS_FILE, revision=backbone.revision))
    except Exception as error:  # its HTTP client, and so its exception types, differ between versions
        cause = error.__cause__ or error
        raise NINError(
            f"The weights of {backbone.name} cannot be downloaded ({type(cause).__name__}: {str(cause)[:120]}). "
            f"Try again later, or download {BACKBONE_WEIGHTS_FILE} of {backbone.repository} elsewhere and pass its "
            "directory as --backbone. To train from scratch, which needs more images for the same accuracy, set "
            "--backbone none."
        ) from error
