"""Lossless cuts, made with none of avlm's code: all of the file is decoded, sliced and written again."""

from fractions import Fraction

import av
import numpy as np

PCM = {"s16": "pcm_s16le", "s32": "pcm_s32le", "flt": "pcm_f32le"}


def write_sound(path, sound, codec, rate=48000, options=None):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, options, layout="mono")
        samples = av.AudioFrame.from_ndarray(np.asarray(sound, "f4")[None], "fltp", "mono")
        samples.sample_rate, samples.pts = rate, 0
        container.mux(stream.encode(samples) + stream.encode(None))
    return path


def write_cut(source, target, start=None, end=None):
    """Writes what `source` shows and plays from `start` up to `end` to `target`, an mkv file.

    The noise that an AAC or AC-3 decoder makes up depends on where decoding began. So for samples equal to the bit,
    write an AAC source with `aac_pns: 0`.
    """
    with av.open(str(source)) as reader, av.open(str(target), "w") as writer:
        origin = min((stream.start_time or 0) * stream.time_base for stream in reader.streams)
        low, high = origin + Fraction(str(start or 0)), origin + Fraction(str(end or 10**9))
        frames = list(reader.decode())
        pictures = [f for f in frames if isinstance(f, av.VideoFrame) and low <= f.pts * f.time_base < high]
        sound = [frame for frame in frames if isinstance(frame, av.AudioFrame)]
        video = _add_video(writer, reader.streams.video[0], pictures[0]) if pictures else None
        if sound and (samples := _samples_between(sound, low, high)):
            audio = writer.add_stream(PCM[samples.format.name], samples.rate, layout=samples.layout.name)
            audio.format = samples.format
            writer.mux(audio.encode(samples) + audio.encode(None))
        first = pictures[0].pts if pictures else 0
        for picture in pictures:
            picture.pts -= first
            writer.mux(video.encode(picture))
        if video:
            writer.mux(video.encode(None))
    return target


def _add_video(writer, source, first):
    size = {"width": first.width, "height": first.height, "pix_fmt": first.format.name}
    video = writer.add_stream("ffv1", source.guessed_rate, time_base=first.time_base, **size)
    video.codec_context.colorspace, video.codec_context.color_range = first.colorspace, first.color_range
    return video


def _samples_between(frames, low, high):
    """Samples are counted from the first, and again from any gap in the track."""
    form, layout, rate = frames[0].format, frames[0].layout, frames[0].rate
    kept, time = [], None
    for frame in frames:
        if time is None or abs(frame.pts * frame.time_base - time) > Fraction(1, 100):
            time = frame.pts * frame.time_base
        samples = frame.to_ndarray().T if form.is_planar else frame.to_ndarray().reshape(frame.samples, -1)
        places = np.arange(frame.samples)
        kept.append(samples[(places >= float((low - time) * rate)) & (places < float((high - time) * rate))])
        time += Fraction(frame.samples, rate)
    if not len(whole := np.concatenate(kept)):
        return None
    cut = av.AudioFrame.from_ndarray(np.ascontiguousarray(whole).reshape(1, -1), form.packed.name, layout.name)
    cut.sample_rate, cut.pts = rate, 0
    return cut
