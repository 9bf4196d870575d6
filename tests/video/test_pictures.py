"""Image queries, against open_clip's own preprocessing."""

import io
import re
import struct
import zlib

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from rvit_deploy.errors import OptionError, VideoError
from rvit_deploy.video import VideoOptions, fit_picture, fit_pictures, read_picture
from tests.live import servers
from tests.video.clips import mean_error, read, texture


@pytest.fixture(scope="module")
def photo():
    data = pytest.importorskip("skimage.data")
    return Image.fromarray(data.astronaut()[:341, 20:])


@pytest.fixture(scope="module")
def preprocess():
    open_clip = pytest.importorskip("open_clip")
    transform = open_clip.image_transform(224, is_train=False, mean=(0, 0, 0), std=(1, 1, 1))
    return lambda image: transform(image).permute(1, 2, 0).numpy() * 255


@pytest.mark.parametrize("size", [(492, 341), (1280, 720), (301, 777), (100, 75), (224, 224), (225, 224)])
def test_arrays_are_resized_as_open_clip_resizes(photo, preprocess, size):
    image = photo.resize(size)
    assert mean_error(fit_picture(np.asarray(image), size=224), preprocess(image)) < 0.6


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.jpg", "RGB", {}),
        ("a.jpg", "RGB", {"progressive": True, "subsampling": 0}),
        ("a.jpg", "L", {}),
        ("a.jpg", "CMYK", {}),
        *[("a.png", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")],
        ("a.webp", "RGB", {}),
        ("a.webp", "RGBA", {"lossless": True, "method": 0}),
        ("a.bmp", "RGB", {}),
        ("a.gif", "P", {}),
        ("a.tiff", "RGB", {}),
        ("a.tiff", "CMYK", {}),
        ("a.tiff", "YCbCr", {"compression": "jpeg"}),
        ("a.tiff", "RGB", {"compression": "jpeg"}),
        ("a.avif", "RGB", {"speed": 10}),
    ],
)
def test_files_are_read_as_pillow_reads_them(photo, preprocess, tmp_path, name, mode, options):
    photo.convert(mode).save(tmp_path / name, **options)
    with Image.open(tmp_path / name) as image:
        error = mean_error(read_picture(tmp_path / name, size=224), preprocess(image.convert("RGB")))
    # Dither magnifies the least difference between two filters.
    assert error < (2.5 if mode == "1" else 1.5)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(photo, preprocess, tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    photo.reduce(2).save(tmp_path / name, exif=exif)
    with Image.open(tmp_path / name) as image:
        assert (
            mean_error(read_picture(tmp_path / name, size=224), preprocess(ImageOps.exif_transpose(image)))
            < 2
        )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "stored", ["beside a broken tag", "beside a tag of the wrong type", "as a LONG", "in XMP"]
)
def test_an_unusual_orientation_is_applied(photo, preprocess, tmp_path, stored):
    tags = [struct.pack("<HHII", 0x0112, 4 if stored == "as a LONG" else 3, 1, 6)]
    if stored == "beside a broken tag":
        tags.append(struct.pack("<HHII", 0x0131, 2, 100, 1 << 20))
    if stored == "beside a tag of the wrong type":
        tags.append(struct.pack("<HHI4s", 0x011A, 2, 3, b"72"))
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + b"".join(tags) + bytes(4)
    options = {"xmp": b'<rdf:Description tiff:Orientation="6"/>'} if stored == "in XMP" else {"exif": exif}
    photo.rotate(90, expand=True).save(tmp_path / "a.jpg", quality=95, **options)
    assert mean_error(read_picture(tmp_path / "a.jpg", size=224), preprocess(photo)) < 3


@pytest.mark.parametrize("options", [{"primary_index": 1}, {"primary_index": 1, "tile_size": 64}])
def test_a_heic_gives_its_whole_primary_picture(photo, tmp_path, options):
    small = photo.resize((128, 128))
    both = pillow_heif.from_pillow(small.rotate(180))
    both.add_from_pillow(small)
    both.save(tmp_path / "a.heic", quality=80, enc_params={"preset": "ultrafast"}, **options)
    assert (b"grid" in (tmp_path / "a.heic").read_bytes()) == ("tile_size" in options)
    assert mean_error(read_picture(tmp_path / "a.heic", size=128), small) < 6


def test_a_picture_is_read_from_any_source(photo, tmp_path):
    photo.save(tmp_path / "a.png")
    data, expected = (tmp_path / "a.png").read_bytes(), fit_picture(np.asarray(photo), size=32)
    file = io.BytesIO(b"skip" + data)
    file.seek(4)
    with servers.serving(servers.send(data)) as server:
        for source in (tmp_path / "a.png", file, f"http://{server.address}/a.png"):
            assert np.array_equal(read_picture(source, size=32), expected)


@pytest.mark.parametrize("side", [12_000, 30_000])
@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_the_pixel_limit_is_named(tmp_path, name, side):
    path = tmp_path / name
    Image.new("RGB", (16, 16)).save(path)
    data = bytearray(path.read_bytes())
    if name == "a.png":
        struct.pack_into(">II", data, 16, side, side)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    else:
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, side, side)
        data[-2:-2] = bytes(side * side // 256)  # FFmpeg first checks that the blocks could fit
    path.write_bytes(data)
    for attempt in (read_picture, read):
        with pytest.raises(VideoError, match="over the limit of 100,000,000 pixels"):
            attempt(path, size=8)


def test_sixteen_bits_keep_their_brightness(photo, preprocess, tmp_path, ffmpeg):
    grey = photo.convert("L")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "grey.png")
    assert mean_error(read_picture(tmp_path / "grey.png", size=224), preprocess(grey)) < 1
    photo.save(tmp_path / "a.png")
    ffmpeg("-i", tmp_path / "a.png", "-pix_fmt", "rgba64be", tmp_path / "deep.png")
    assert mean_error(read_picture(tmp_path / "deep.png", size=224), preprocess(photo)) < 1


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tiff"])
@pytest.mark.parametrize(("inks", "ground"), [((0, 0), 255), ((255, 255), 0), ((0, 255), 128)])
def test_ink_is_laid_on_a_ground_that_shows_it(photo, tmp_path, name, inks, ground):
    drawing = Image.new("RGB", (64, 64), (inks[0],) * 3)
    drawing.paste((inks[1],) * 3, (0, 0, 32, 64))
    drawing.putalpha(photo.convert("L").resize((64, 64)))
    drawing.save(tmp_path / name, lossless=True)
    expected = Image.alpha_composite(Image.new("RGBA", (64, 64), (ground,) * 3), drawing).convert("RGB")
    assert mean_error(read_picture(tmp_path / name, size=64), expected) < 1


def test_a_palettes_clear_colour_is_ground_and_an_empty_alpha_is_ignored(photo, tmp_path):
    drawing = Image.fromarray(np.eye(8, dtype=np.uint8), "P")
    drawing.putpalette([0] * 6)
    drawing.save(tmp_path / "a.png", transparency=0)
    assert np.array_equal(read_picture(tmp_path / "a.png", size=8)[..., 0], 255 - 255 * np.eye(8))
    (empty := photo.resize((8, 8))).putalpha(0)
    empty.save(tmp_path / "a.png")
    assert np.array_equal(read_picture(tmp_path / "a.png", size=8), empty.convert("RGB"))


@pytest.mark.parametrize("name", ["a.png", "a.avif", "a.heic"])
@pytest.mark.parametrize(("transfer", "code"), [("smpte2084", 16), ("arib-std-b67", 18)])
def test_an_hdr_picture_is_tone_mapped_as_by_ffmpeg(tmp_path, ffmpeg, name, transfer, code):
    signal, path = Image.fromarray(texture(64, 64, blur=32) // 4 * 3), tmp_path / name
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([9, code, 0, 1]))
    tags = {
        "color_primaries": 9,
        "transfer_characteristics": code,
        "matrix_coefficients": 6,
        "full_range_flag": 1,
    }
    signal.save(tmp_path / "plain.png")
    signal.save(path, pnginfo=chunks, quality=95, subsampling="4:4:4", **tags)
    if name == "a.avif":
        path.write_bytes(
            re.sub(rb"(?s)nclx....", b"nclx\0\x09\0" + bytes([code]), path.read_bytes(), count=1)
        )
    chain = f"format=gbrp,setparams=color_trc={transfer}:color_primaries=bt2020:colorspace=gbr:range=pc,"
    chain += "zscale=t=linear:npl=100,format=gbrpf32le,zscale=p=bt709,"
    chain += "tonemap=hable:desat=0:peak=10,zscale=t=bt709,format=gbrp"
    mapped = ffmpeg("-i", tmp_path / "plain.png", "-vf", chain, "-pix_fmt", "rgb24", "-f", "rawvideo", "-")
    expected = np.frombuffer(mapped, np.uint8).reshape(64, 64, 3)
    assert mean_error(read_picture(path, size=64), expected) < 4 < mean_error(signal, expected) / 2


def test_a_colour_profile_is_applied(photo, tmp_path):
    """This one is sRGB with red and blue exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"\0XYZ?").replace(b"bXYZ", b"rXYZ").replace(b"\0XYZ?", b"bXYZ")
    small = np.asarray(photo.resize((32, 32)))
    for stored, stated in ((small[..., ::-1], swapped), (small, profile[:99])):
        Image.fromarray(stored).save(tmp_path / "a.png", icc_profile=stated)
        assert mean_error(read_picture(tmp_path / "a.png", size=32), small) < 1


def test_what_a_phone_appends_to_a_jpeg_is_ignored(photo, kinds, tmp_path):
    photo.save(tmp_path / "plain.jpg")
    photo.save(tmp_path / "depth.jpg", "MPO", save_all=True, append_images=[photo.reduce(4).convert("L")])
    for name in ("h264.mp4", "mjpeg.avi"):
        (tmp_path / f"{name}.jpg").write_bytes(
            (tmp_path / "plain.jpg").read_bytes() + (kinds / name).read_bytes()
        )
    plain = read_picture(tmp_path / "plain.jpg", size=64)
    for path in tmp_path.iterdir():
        assert np.array_equal(read_picture(path, size=64), plain), path.name


def test_a_video_gives_what_its_frames_give_when_the_host_decodes_them(kinds, preprocess):
    with av.open(str(kinds / "h264.mp4")) as container:
        frame = next(container.decode()).to_image()
    assert mean_error(read(kinds / "h264.mp4", size=224, fit="crop").pixels[0], preprocess(frame)) < 0.5


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.gif"])
def test_half_a_file_is_refused(photo, tmp_path, name):
    path = tmp_path / name
    photo.save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(VideoError, match=f"{name}: "):
        read_picture(path, size=224)


@pytest.mark.parametrize("size", [32, 64])
@pytest.mark.parametrize("threads", [1, 3])
def test_pictures_that_share_a_buffer_are_resized_in_order(threads, size):
    def through_one_buffer():
        buffer = np.empty((64, 96, 3), np.uint8)
        for seed in range(20):
            buffer[:] = texture(96, 64, seed)
            yield buffer

    fitted = list(fit_pictures(through_one_buffer(), VideoOptions(), size=size, threads=threads))
    assert np.array_equal(fitted, [fit_picture(texture(96, 64, seed), size=size) for seed in range(20)])


def test_any_layout_of_array_gives_the_same_new_array():
    picture = texture(64, 64)
    for size in (64, 32):
        result = fit_picture(picture[::-1, :, ::-1], size=size)
        assert np.array_equal(result, fit_picture(picture[::-1, :, ::-1].copy(), size=size))
        assert not np.shares_memory(result, picture)


@pytest.mark.parametrize(
    "picture",
    [[[0]], np.zeros((4, 4, 3)), *(np.zeros(shape, np.uint8) for shape in ((4, 4), (4, 4, 4), (0, 4, 3)))],
)
def test_an_array_that_is_not_rgb_is_refused(picture):
    with pytest.raises(OptionError, match=r"Give .*uint8"):
        fit_picture(picture, size=8)


def test_floats_keep_their_brightness(photo, preprocess, tmp_path):
    grey = photo.convert("L")
    Image.fromarray(np.asarray(grey, np.float32) / 255).save(tmp_path / "a.tiff")
    assert mean_error(read_picture(tmp_path / "a.tiff", size=224), preprocess(grey)) < 1


@pytest.mark.parametrize("name", ["a.dpx", "a.mp4"])
def test_a_format_that_only_ffmpeg_knows_gives_its_first_frame(photo, preprocess, tmp_path, ffmpeg, name):
    photo.save(tmp_path / "a.png")
    ffmpeg("-i", tmp_path / "a.png", tmp_path / name)
    assert mean_error(read_picture(tmp_path / name, size=224), preprocess(photo)) < 4
