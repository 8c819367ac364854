"""A folder's pictures, sounds and videos stay with their row through `decode`."""

import av
import numpy as np
import PIL.Image
import pytest
import soundfile
from resuming import on_ranks

import asyncdata as ad
from asyncdata.testing import check_resume


@pytest.mark.slow
def test_all_three_decoders_keep_to_their_row(tmp_path):
    lines = ["n,image_file_name,audio_file_name,video_file_name"]
    for n in range(4):
        pixels = np.full((32, 32, 3), n * 50, np.uint8)
        PIL.Image.fromarray(pixels).save(tmp_path / f"{n}.png")
        soundfile.write(tmp_path / f"{n}.wav", np.full(8000, n / 5), 8000)
        with av.open(str(tmp_path / f"{n}.mp4"), "w") as film:
            stream = film.add_stream("mpeg4", rate=10, width=32, height=32)
            for _ in range(10):
                film.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
            film.mux(stream.encode())
        lines.append(f"{n},{n}.png,{n}.wav,{n}.mp4")
    (tmp_path / "metadata.csv").write_text("\n".join(lines))

    def numbers(row):
        means = row["image"].mean() / 50, row["audio"].mean() * 5, row["video"].mean() / 50
        return [row["n"], *(round(float(mean)) for mean in means)]

    decode = ad.decode(
        image=ad.Image(8, crop="random"), audio=ad.Audio(16000, seconds=0.5), video=ad.Video(2, seconds=0.5)
    )
    pipeline = ad.dataset(tmp_path, shuffle=True) | decode | ad.map(numbers)
    first, second = on_ranks(pipeline, 2)[0]
    assert sorted(first + second) == [[n] * 4 for n in range(4)]
    check_resume(pipeline)
