"""Expected failures. Each message names what failed and, where there is one, the fix."""


class VideoInferError(Exception):
    """Base of every error that videoinfer raises on purpose."""


class SettingsError(VideoInferError, ValueError):
    """An argument, flag or model setting is not valid."""


class ModelError(VideoInferError, RuntimeError):
    """A model cannot be fetched, understood, built or run."""


class SourceError(VideoInferError, OSError):
    """A source cannot be found or read."""


class DeviceError(VideoInferError, RuntimeError):
    """A device or engine is absent or unusable."""


class CopyForbidden(DeviceError):
    """Zero copy is required, and pixels or tensors would have to cross between host and GPU."""


class OutputError(VideoInferError, OSError):
    """Results cannot be written."""
