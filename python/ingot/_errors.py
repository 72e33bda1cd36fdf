"""The exceptions, which mirror those of the C++ API."""


class Error(RuntimeError):
    """The base of every exception that Ingot raises."""


class FileError(Error):
    """A file is missing, unreadable or unwritable."""


class ModelError(Error):
    """A model is damaged, or breaks an operator's rules."""


class UnsupportedError(ModelError):
    """A valid model needs something that Ingot lacks."""


class OptionError(Error):
    """An option has a value that cannot be honoured."""


class InputError(Error):
    """A request has the wrong names, types or shapes, or data that an operator rejects."""


class OverloadedError(Error):
    """A request is refused, because too many are waiting or it has waited too long. It has not been run."""


class DeviceError(Error):
    """A device, its driver or one of its libraries is absent or has failed."""


class OutOfMemoryError(DeviceError):
    """The host or the device has too little memory left."""


class InternalError(Error):
    """A bug in Ingot."""


for _kind in (Error, *Error.__subclasses__(), UnsupportedError, OutOfMemoryError):
    _kind.__module__ = "ingot"  # Tracebacks then show the public name.
