"""Rendered text and crops of photographs. A drawing function makes one RGB picture."""

import textwrap
from functools import cache, partial
from pathlib import Path

import matplotlib
import numpy as np
import skimage.data
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

from benchmarks import pretrained
from benchmarks.sweep.texts import sentences

_FONTS = ("DejaVuSans", "DejaVuSans-Bold", "DejaVuSansMono", "DejaVuSerif", "STIXGeneral")
# Where each subject is in scikit-image's photographs: the name, the centre and a side that fits.
FACE = [("astronaut", 225, 118, 165)]
HEADS = [("astronaut", 225, 125, 230), ("camera", 220, 140, 220)]
EYES = [("astronaut", 203, 101, 50), ("astronaut", 247, 103, 50)]
PEOPLE = [("astronaut", 220, 240, 480), ("camera", 190, 280, 480)]
# The only hands are gloved, so the hand models mostly see no hand.
GLOVES = [("camera", 205, 222, 150), ("camera", 312, 200, 130), ("astronaut", 256, 256, 400)]


def samples(draw, prepare, count, seed):
    random = np.random.default_rng(seed)
    pictures = (np.asarray(draw(random, sentences(seed)), np.float32) for _ in range(count))
    return [[np.ascontiguousarray(prepare(x)[None], np.float32)] for x in pictures]


@cache
def _photograph(name):
    return Image.fromarray(getattr(skimage.data, name)()).convert("RGB")


def view(subjects, size, random, _=None):
    name, x, y, side = subjects[random.integers(len(subjects))]
    side *= random.uniform(0.8, 1.25)
    x, y = np.array([x, y]) + random.uniform(-0.08, 0.08, 2) * side
    turned = _photograph(name).rotate(random.uniform(-12, 12), Image.BILINEAR, center=(x, y))
    crop = turned.crop((x - side / 2, y - side / 2, x + side / 2, y + side / 2))
    crop = crop.resize((size, size), Image.BILINEAR)
    gain = random.uniform(0.6, 1.1)
    return (ImageOps.mirror(crop) if random.random() < 0.5 else crop).point(lambda v: v * gain)


def group(random, _):
    """Four views side by side, as in a video call, to give a detector several things to find."""
    views = [view(FACE + HEADS, 160, random) for _ in range(4)]
    return np.vstack([np.hstack(views[:2]), np.hstack(views[2:])])


def _font(random, size):
    name = f"{random.choice(_FONTS)}.ttf"
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", name), int(size))


def _sheet(size, random):
    """Tinted paper, and a function that writes on it."""
    paper = Image.new("RGB", size, tuple(random.integers(215, 256, 3)))
    return paper, partial(ImageDraw.Draw(paper).text, fill=tuple(random.integers(0, 80, 3)))


def _scanned(picture, random):
    soft = np.asarray(picture.filter(ImageFilter.GaussianBlur(random.uniform(0, 0.7))))
    return np.clip(soft + random.normal(0, random.uniform(0, 5), soft.shape), 0, 255).round()


def line(height, width, random, prose, turns=(0,)):
    """As many words as fit in `width`. The picture ends where they do."""
    font, words = _font(random, height * random.uniform(0.55, 0.8)), random.choice(prose).split()
    while len(words) > 1 and font.getlength(" ".join(words)) > width - 8:
        words.pop()
    text = " ".join(words)
    paper, write = _sheet((min(width, int(font.getlength(text)) + 8), height), random)
    write((4, height / 2), text, font=font, anchor="lm")
    return _scanned(paper.rotate(random.choice(turns)), random)


def page(height, width, random, prose):
    """Paragraphs, with a heading or a photograph here and there."""
    paper, write = _sheet((width, height), random)
    body = _font(random, random.uniform(11, 18))
    margin = y = int(width * random.uniform(0.04, 0.12))
    columns = int((width - 2 * margin) / body.getlength("an example") * 10)
    while y < height - 2 * margin:
        if (choice := random.random()) < 0.1:
            (figure,) = pretrained.crops(width // 3, 1, random, [skimage.data.coffee()])
            paper.paste(Image.fromarray(np.uint8(figure)), (width // 3, y))
            y += width // 3
        elif choice < 0.35:
            heading = " ".join(random.choice(prose).split()[:3]).title()
            write((margin, y), heading, font=_font(random, body.size * 1.5))
            y += body.size * 3 // 2
        else:
            for text in textwrap.wrap(" ".join(random.choice(prose, 3)), columns):
                write((margin, y), text, font=body)
                y += body.size * 4 // 3
        y += body.size
    return _scanned(paper, random)


def turned_page(random, prose):
    """The middle of a page that has been shrunk to 256 pixels, with any side up."""
    small = Image.fromarray(np.uint8(page(512, 512, random, prose))).reduce(2)
    return small.crop((16, 16, 240, 240)).rotate(90 * random.integers(4))


def table(random, prose):
    rows, columns, step = random.integers(3, 8), random.integers(2, 5), random.integers(28, 44)
    paper, write = _sheet((488, rows * step + 8), random)
    font, width = _font(random, 14), 480 // columns
    for row, column in np.ndindex(rows, columns):
        x, y = 4 + column * width, 4 + row * step
        ImageDraw.Draw(paper).rectangle((x, y, x + width, y + step), outline="black")
        word = random.choice(random.choice(prose).split())[:10]
        text = f"{random.uniform(0, 999):.1f}" if row and column else word
        write((x + 8, y + step / 2), text, font=font, anchor="lm")
    return _scanned(paper, random)


def characters(random, _):
    """Large letters scattered over a photograph, which is what ddddocr's detector looks for."""
    picture = view([("coffee", 300, 200, 250), ("chelsea", 225, 150, 200)], 416, random)
    for cell in random.choice(9, random.integers(3, 7), replace=False):
        place = np.array(divmod(cell, 3)) * 130 + random.uniform(15, 60, 2)
        letter, font = random.choice(list("ABEGHKMRSW2358")), _font(random, random.uniform(50, 75))
        colour = tuple(random.integers(0, 256, 3))
        ImageDraw.Draw(picture).text(tuple(place), letter, colour, font, stroke_width=2)
    return picture
