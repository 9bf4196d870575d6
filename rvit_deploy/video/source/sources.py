"""Opens a path, URL or file object, with a protocol whitelist that keeps FFmpeg from opening others."""

import errno
import io
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

import av
from av import FFmpegError
from av.codec.hwaccel import HWAccel
from av.container import InputContainer
from av.error import InvalidDataError

from rvit_deploy.errors import OptionError, VideoError
from rvit_deploy.video.options import MAX_PICTURE_BYTES, MAX_PIXELS, NETWORK_TIMEOUT_SECONDS, Source
from rvit_deploy.video.source.urls import URL, is_camera, is_url

_WEB_PROTOCOLS = "http,https,httpproxy,tcp,tls,crypto"
_CAMERA_PROTOCOLS = {"rtsp": "tcp", "rtsps": "tcp,tls", "rtmp": "rtmp,tcp", "rtmps": "rtmps,tcp,tls"}
_HEAD_BYTES = 128
_PLAYLIST = re.compile(rb"(\xef\xbb\xbf)?\s*(#EXTM3U|ffconcat version|\[playlist\]|(<\?xml[^>]*>\s*)?<MPD)")
_PLAYLIST_REFUSAL = (
    "It is a playlist, and a local one is not followed. Give the videos that it lists, or its http URL."
)
_UNREADABLE = "It is not a video or picture that FFmpeg can read, or its header is damaged"
_PROTOCOLS = {"http": _WEB_PROTOCOLS, "https": _WEB_PROTOCOLS, **_CAMERA_PROTOCOLS}


def may_stall(source: Source) -> bool:
    """Whether this is a server or a named pipe, for which FFmpeg itself waits, deaf to Ctrl-C."""
    with suppress(OSError):  # opening a bad path reports the cause
        if isinstance(source, str | os.PathLike):
            return is_url(source) or Path(os.fsdecode(source)).is_fifo()
    return False


def cause_of(error: BaseException) -> str:
    """The error without its file name, which for a URL holds the secrets."""
    return str(getattr(error, "strerror", None) or error)


def as_sentence(cause: str) -> str:
    return cause if cause.endswith(".") else f"{cause}."


@contextmanager
def naming_errors(name: str) -> Iterator[None]:
    """Re-raise decoding, I/O and option errors as a VideoError whose message begins with `name`."""
    try:
        yield
    except (VideoError, OptionError, FFmpegError, OSError, MemoryError) as error:
        raise VideoError(f"{name}: {as_sentence(cause_of(error) or 'Out of memory')}") from None


class HostFile:
    """Wraps the caller's file object for PyAV. Offsets count from its position when it was given.

    PyAV re-raises a file object's exception from some later, unrelated call, so it is kept in `error`.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.error: Exception | None = None
        try:
            self._start = file.tell() if file.seekable() else None
        except (AttributeError, OSError, ValueError):
            self._start = None
        self._drained = False
        self.head = b""

    def read(self, count: int) -> bytes:
        try:
            data = "" if isinstance(self._file, io.TextIOBase) else self._read(count)
            if not isinstance(data, bytes | bytearray | memoryview):
                kind = type(data).__name__
                raise TypeError(f"read() gave {kind}, not bytes; it must be binary and blocking")
        except Exception as error:
            self.error = self.error or error
            return b""
        self.head = self.head or bytes(data[:_HEAD_BYTES])
        return bytes(data)

    def _read(self, count: int) -> object:
        file: object = self._file
        if self._start is not None or type(file) is not io.BufferedReader:
            return self._file.read(count)
        # A buffered pipe holds data back until it has `count` bytes, and waits with its lock held, which
        # aborts an interpreter that exits meanwhile. So once its buffer is empty, go round it.
        if self._drained:
            return file.raw.read(count)
        data = file.read1(count)
        self._drained = len(data) < count
        return data

    def seekable(self) -> bool:
        return self._start is not None

    def seek(self, offset: int, whence: int) -> int:
        # A damaged file asks for impossible offsets, and FFmpeg takes -1 as the refusal.
        if self._start is None or (whence == os.SEEK_SET and offset < 0):
            return -1
        try:
            self._file.seek(offset + self._start if whence == os.SEEK_SET else offset, whence)
            return self.tell()
        except (OSError, ValueError, OverflowError):
            return -1
        except Exception as error:
            self.error = self.error or error
            return -1

    def tell(self) -> int:
        return self._file.tell() - (self._start or 0)


class Input:
    """An open container. `path` is set for a regular local file. A `raw` container's packets are its bytes.

    `timeout` is in seconds, and only for a URL. 0 gives the default.
    """

    _status: os.stat_result

    def __init__(
        self, source: Source, hardware: HWAccel | None = None, timeout: float = 0, raw: bool = False
    ) -> None:
        self._hardware, self._format = hardware, "data" if raw else None
        self._timeout = timeout or NETWORK_TIMEOUT_SECONDS
        self._host_file: HostFile | None = None
        self.path: Path | None = None
        url = URL.fullmatch(source) if isinstance(source, str) else None
        self.is_remote = url is not None
        self.is_pipe = False
        if isinstance(source, str | os.PathLike) and "\0" in os.fsdecode(source):
            raise VideoError("A path or URL cannot hold a null character.")
        began, silence = time.monotonic(), f"The server sent no video within {self._timeout:g} s."
        try:
            if url:
                self.container = self._open_url(url["scheme"].lower(), url["address"])
            elif source == "":
                raise VideoError("The path is empty.")
            elif isinstance(source, str | os.PathLike):
                self.container = self._open_path(Path(os.fsdecode(source)))
            else:
                self._host_file = HostFile(source)
                self.is_pipe = not self._host_file.seekable()
                self.container = self._open(self._host_file, "none")
        except FFmpegError as error:
            self.raise_read_error()
            # Judged by the elapsed time, since RTSP reports its timeout as invalid data.
            if self.is_remote and time.monotonic() - began >= self._timeout:
                raise VideoError(silence) from None
            if error.errno == errno.EIO and url and url["scheme"].lower() in ("https", "rtsps", "rtmps"):
                raise VideoError(
                    "The TLS connection failed. If the server signs its own certificate, name the "
                    "certificate's file in SSL_CERT_FILE."
                ) from None
            if self._host_file and _PLAYLIST.match(self._host_file.head):
                raise VideoError(_PLAYLIST_REFUSAL) from None
            is_network_fault = self.is_remote and not isinstance(error, InvalidDataError)
            if hardware is not None or is_camera(source) or is_network_fault:
                raise
            raise VideoError(f"{_UNREADABLE} ({cause_of(error)}).") from None
        # A wait for the first frames that times out is no error to FFmpeg, and another would follow.
        if is_camera(source) and time.monotonic() - began >= self._timeout:
            videos = self.container.streams.video
            if videos and all(each.start_time is None and not each.duration for each in videos):
                self.container.close()
                raise VideoError(silence)

    @property
    def can_seek(self) -> bool:
        # A server may not serve ranges, and by the time a seek fails the beginning is gone.
        return not (self.is_pipe or self.is_remote)

    def again(self, options: dict[str, str] | None = None) -> InputContainer | None:
        """A second container on a local source that can seek. For a file object, it displaces the first."""
        if self.path:
            return self._open_path(self.path, options)
        if self._host_file and self._host_file.seek(0, os.SEEK_SET) == 0:
            return self._open(self._host_file, "none", options)
        return None

    @contextmanager
    def looking_ahead(self, options: dict[str, str] | None = None) -> Iterator[InputContainer | None]:
        """`again`, for the length of a block. The first container then goes on from where it was."""
        file = None if self.is_pipe else self._host_file
        position = file.tell() if file else 0
        with self.again(options) or nullcontext() as container:
            yield container
        if file:
            file.seek(position, os.SEEK_SET)

    def raise_read_error(self) -> None:
        if self._host_file and (error := self._host_file.error):
            raise VideoError(f"Reading the file object failed: {cause_of(error) or type(error).__name__}")

    def _open_path(self, path: Path, options: dict[str, str] | None = None) -> InputContainer:
        # Given only a descriptor, FFmpeg follows no playlist to other files, nor reads a name as a pattern.
        with path.open("rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            self.is_pipe = not stat.S_ISREG(status.st_mode)
            if self.path and not os.path.samestat(status, self._status):
                raise FileNotFoundError(errno.ENOENT, "Another file has taken its name")
            if not self.is_pipe:
                self.path, self._status = path.absolute(), status
                if status.st_size == 0:
                    raise VideoError("The file is empty.")
                if _PLAYLIST.match(file.read(_HEAD_BYTES)):
                    raise VideoError(_PLAYLIST_REFUSAL)
                file.seek(0)
            return self._open("fd:", "fd", {"fd": str(file.fileno()), **(options or {})})

    def _open_url(self, scheme: str, rest: str) -> InputContainer:
        import ssl

        if scheme not in _PROTOCOLS:
            known = ", ".join(_PROTOCOLS)
            raise VideoError(f"{scheme} URLs are not supported. Give a path, or a URL of {known}.")
        if re.match(r"(:\d*)?([/?#]|$)", rest):
            raise VideoError("The URL names no host.")
        options = {"tls_verify": "1"}
        if scheme.startswith("http"):
            # Once a server agrees to close, FFmpeg takes a chunked reply that is cut short for a whole one.
            options["headers"] = "Connection: keep-alive\r\n"
        if scheme in _CAMERA_PROTOCOLS:
            options["fpsprobesize"] = "0"  # frames that are probed arrive late
        if scheme.startswith("rtsp"):
            options |= {"rtsp_transport": "tcp", "allowed_media_types": "video", "analyzeduration": "500000"}
        if certificates := ssl.get_default_verify_paths().cafile:
            options["ca_file"] = certificates
        return self._open(f"{scheme}://{rest}", _PROTOCOLS[scheme], options, self._timeout)

    def _open(
        self, file: Any, protocols: str, options: dict[str, str] | None = None, timeout: float | None = None
    ) -> InputContainer:
        container: InputContainer = av.open(
            file,
            "r",
            self._format,
            options={"max_pixels": str(MAX_PIXELS)},
            # The timestamps that genpts makes up come out shuffled where there are B-frames.
            container_options={"protocol_whitelist": protocols, "fflags": "-genpts", **(options or {})},
            metadata_errors="ignore",
            timeout=timeout,
            hwaccel=self._hardware,
        )
        return container


def read_whole(source: Source) -> bytes:
    """The bytes of a picture, from a source of any kind."""
    opened, data = Input(source, raw=True), bytearray()
    with opened.container as container:
        size = container.size or 0
        for packet in container.demux():
            data += memoryview(packet) if packet.size else b""
            if max(len(data), size) > MAX_PICTURE_BYTES:
                raise VideoError(f"It is over the limit for a picture, {MAX_PICTURE_BYTES >> 20} MB.")
    opened.raise_read_error()
    return bytes(data)
