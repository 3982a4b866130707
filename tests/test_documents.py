"""`digits read`: tables, forms, spreadsheets and their review in a browser."""

import csv
import json
import re
import shutil
from pathlib import Path

import cv2
import numpy as np
import openpyxl
import pillow_heif
import pytest
from drawings import apply_illumination, colorize_mask, draw_mask
from helpers import ROOT
from PIL import Image, ImageDraw, ImageFont

import digits
from digits.data.sources.catalog import read_source
from digits.errors import UserError

MODEL = ROOT / "tests/fixtures/small-reader.safetensors"
LEFT, TOP, CELL_WIDTH, CELL_HEIGHT = 150, 260, 220, 80
VALUES = [
    ["".join(each) for each in row]
    for row in np.random.RandomState(0).choice(list("023457"), (9, 4, 3))
]
VALUES[2][1], VALUES[4][0] = "", "007"
TEMPLATE = r"""
page: sample.png
fields:
  total: {box: [370, 260, 590, 340], format: '\d\.\d\d'}
  =code: {box: [150, 580, 370, 660]}
"""


@pytest.fixture(scope="module")
def reader():
    return digits.load(MODEL)


def draw_page(rules="solid", values=VALUES, title="Register of weekly deliveries"):
    mask = Image.new("L", (1200, 1600))
    canvas, row_count, column_count = ImageDraw.Draw(mask), *np.shape(values)
    xs, ys = (
        LEFT + CELL_WIDTH * np.arange(column_count + 1),
        TOP + CELL_HEIGHT * np.arange(row_count + 1),
    )
    if rules != "none":
        for y, text in (90, title), (1100, f"Signed for the {title.lower()} by"):
            canvas.text((LEFT, y), text, 255, ImageFont.load_default(44))
        level = 30 if rules == "faint" else 200
        for x in xs:
            canvas.line([(x, ys[0]), (x, ys[-1])], level, 2)
        for y in [ys[0], ys[-1]] if rules == "columns" else ys:
            for x in range(xs[0], xs[-1], 6):
                canvas.line([(x, y), (x + (1 if rules == "dotted" else 6), y)], level, 2)
    for (row, column), text in np.ndenumerate(values):
        mask.paste(255, mask=draw_mask(text, mask.size, (xs[column] + 30, ys[row] + 18), 0.45, 4))
    return colorize_mask(mask, "#202040", "#f4f0e0")


def photograph(page):
    """Seen at an angle, on a dark desk, in uneven light."""
    corners = np.float32([(0, 0), (1200, 0), (1200, 1600), (0, 1600)])
    seen = np.float32([(260, 110), (1390, 230), (1400, 1890), (60, 1750)])
    matrix = cv2.getPerspectiveTransform(corners, seen)
    photo = cv2.warpPerspective(np.asarray(page), matrix, (1500, 2000), borderValue=(60, 45, 30))
    return apply_illumination(Image.fromarray(photo), np.linspace(0.65, 1, 1500)[None])


def to_grid(cells):
    grid = np.full((cells[-1].row, cells[-1].column), None)
    for cell in cells:
        grid[cell.row - 1, cell.column - 1] = cell.text
    return grid.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("rules", ["solid", "dotted", "faint", "columns", "none"])
def test_table_is_read_in_its_grid(reader, rules):
    draw_page(rules).save("page.png")
    assert to_grid(digits.read("page.png", reader)) == VALUES


@pytest.mark.slow
@pytest.mark.slow_except("93")
@pytest.mark.parametrize("angle", [-20, 93, 180, 270])
def test_turned_page_gives_boxes_in_its_own_pixels(reader, angle):
    marker = Image.new("L", (1200, 1600))
    marker.paste(255, (LEFT, TOP, LEFT + CELL_WIDTH, TOP + CELL_HEIGHT))
    draw_page().rotate(angle, Image.Resampling.BICUBIC, True, fillcolor="#f4f0e0").save("page.png")
    cells = digits.read("page.png", reader)
    assert to_grid(cells) == VALUES
    assert cells[0].box == pytest.approx(marker.rotate(angle, expand=True).getbbox(), abs=8)


@pytest.mark.slow
def test_photo_in_perspective(reader):
    pillow_heif.from_pillow(photograph(draw_page())).save("photo.HEIC", quality=80)
    assert to_grid(digits.read("photo.HEIC", reader)) == VALUES


@pytest.mark.slow
@pytest.mark.slow_except("pdf")
@pytest.mark.parametrize("suffix", ["pdf", "tif"])
def test_page_without_a_table_is_reported(run_command, suffix):
    prose = draw_page("none", [[""]])
    for y in range(100, 900, 60):
        ImageDraw.Draw(prose).text(
            (100, y), "We thank you warmly", "black", ImageFont.load_default(40)
        )
    pages = [draw_page(), draw_page("none", [[""]]), prose]
    pages[0].save(f"a.{suffix}", save_all=True, append_images=pages[1:], resolution=200)
    status, output = run_command("read", f"a.{suffix}", "--model", MODEL, "--json")
    first, *_, blank, text = map(json.loads, output.splitlines())
    assert status == 1 and [blank["page"], text["page"]] == [2, 3]
    assert "no table" in blank["reason"] and "no table" in text["reason"]
    assert list(first) == ["input", "page", "table", "row", "column", "box", "text", "confidence"]


@pytest.mark.slow
def test_spreadsheets_keep_text_and_mark_doubts(run_command):
    draw_page().save("page.png")
    Path("fixes.csv").write_text("Input;Page;Table;Row;Column;Text\n./page.png;1;1;1;1;=2+2\n")
    arguments = ["read", "page.png", "--model", MODEL, "--corrections", "fixes.csv"]
    arguments += ["--column-format", r"4=\d\d", "--min-confidence", "0.2"]
    for name in ("out.xlsx", "out.csv"):
        assert run_command(*arguments, "--output", name)[0] == 0
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert [(sheet[n].value, sheet[n].data_type) for n in ("A1", "A5")] == [
        ("=2+2", "s"),
        ("007", "s"),
    ]
    assert {cell.column_letter for row in sheet.rows for cell in row if cell.comment} == {"D"}
    rows = list(csv.reader(Path("out.csv").read_text().splitlines()))
    assert (rows[0][0], rows[4][0]) == ("'=2+2", "007") and {row[4] for row in rows} == {"check D"}
    Path("fixes.csv").write_text("input,page,table,row,column,text\npage.png,1,1,99,1,5\n")
    with pytest.raises(UserError, match="cells that were not read"):
        run_command(*arguments)


@pytest.mark.slow
def test_template_gives_a_row_for_each_sheet_that_aligns(run_command):
    draw_page(values=np.full((9, 4), "")).save("sample.png")
    Path("form.yaml").write_text(TEMPLATE)
    photograph(draw_page()).rotate(90, expand=True).save("a.jpg")
    draw_page(title="Annual statement of accounts", values=VALUES[:3]).save("b.png")
    status, _ = run_command(
        "read",
        "a.jpg",
        "b.png",
        "--model",
        MODEL,
        "--template",
        "form.yaml",
        "--output",
        "out.csv",
        "--min-confidence=0.2",
    )
    header, first, second = csv.reader(Path("out.csv").read_text().splitlines())
    assert status == 1 and header == ["input", "page", "total", "'=code"]
    assert first == ["a.jpg", "1", f"{int(VALUES[0][1]) / 100:.2f}", "007"]
    assert "does not align" in second[2]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_review_by_keyboard_survives_a_reload(run_command):
    from playwright.sync_api import expect, sync_playwright

    draw_page(values=VALUES[:3]).save("<b>.png")
    arguments = ["read", "<b>.png", "--model", MODEL, "--column-format", r"4=\d\d"]
    run_command(*arguments, "--min-confidence=0.2", "--review", "review.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(Path("review.html").absolute().as_uri())

        def type_keys(text, key):
            page.wait_for_function("isShown")
            page.keyboard.type(text)
            page.keyboard.press(key)

        type_keys("11", "Enter")
        type_keys("222", "Enter")
        expect(page.get_by_role("alert")).to_contain_text("does not match the format")
        type_keys("", "Enter")
        type_keys("3", "ArrowUp")
        page.reload()
        expect(page.get_by_role("status")).to_have_text("2 of 3 (checked); 2 checked")
        expect(page.get_by_role("textbox")).to_have_value("222")
        expect(page.locator("#detail rect")).to_be_in_viewport()
        expect(page.locator("#title")).to_have_text("<b>.png, page 1, table 1, row 2, column 4")
        type_keys("", "ArrowDown")
        expect(page.get_by_role("textbox")).to_have_value("3")
        with page.expect_download() as download:
            page.keyboard.press("Control+s")
        download.value.save_as("corrections.csv")
    output = run_command(*arguments, "--corrections", "corrections.csv", "--json")[1]
    cells = [cell for cell in map(json.loads, output.splitlines()) if cell["column"] == 4]
    assert [cell["text"] for cell in cells if cell["confidence"] == 1] == ["11", "222"]


@pytest.mark.slow
def test_finetuning_finds_each_block_and_learns_its_convention(run_train, capsys):
    Path("typed").mkdir()
    for seed in range(5):
        values = np.random.RandomState(seed).permutation(np.ravel(VALUES)).reshape(9, 4)
        draw_page(values=values).save(f"typed/{seed}.png")
        block = values[2:, 1:] if seed else np.full((7, 3), "999")
        rows = (";".join(text and f"{text[0]},{text[1:]}" for text in row) for row in block)
        Path(f"typed/{seed}.csv").write_text("\n".join(rows))
    [source] = read_source("typed").values()
    assert "not used: 0.png (only 0 of its 21" in capsys.readouterr().err
    assert source.get_name(len(source) - 1).endswith("4.png, page 1, row 9, column 4")
    readings = digits.load("builtin:numbers").predict(
        list(map(source.read_image, range(len(source))))
    )
    assert (
        np.mean(
            [
                r.text == name.replace(",", "")
                for r, name in zip(readings, source.names, strict=True)
            ]
        )
        > 0.95
    )
    overrides = ["init_from=builtin:numbers", "data.source=typed", "epochs=25", "batch_size=16"]
    run = run_train(*overrides, config="finetune")
    [initial] = re.findall(r"([\d.]+)% of whole lines.*before fine-tuning", capsys.readouterr().out)
    assert float(initial) < 5  # Only a blank cell can be right, as the ink has no commas.
    assert run.read_summary()["test_accuracy"] > 0.7


def test_built_in_reader_is_small_and_holds_no_local_path(run_command):
    draw_page().save("page.png")
    assert to_grid(digits.read("page.png")) == VALUES
    run_command("export", "builtin:numbers", "copy.safetensors")
    assert Path("copy.safetensors").stat().st_size < 5e6
    config = digits.load("copy.safetensors").metadata.config
    assert config.data.source == "mnist-forms" and not config.run_dir.startswith("/")


def test_totals_below_the_table_and_blots_are_not_lost(reader):
    page = draw_page("none", np.vstack([np.full((9, 4), ""), ["234", "", "570", "32"]]))
    page.paste(draw_page().crop((0, 0, 1200, TOP + 9 * CELL_HEIGHT + 2)))
    page.paste("black", (LEFT + 30, TOP + 18, LEFT + 190, TOP + 63))
    page.save("page.png")
    first, *_ = cells = digits.read("page.png", reader)
    assert first.confidence < 0.9
    assert [cell.text for cell in cells if cell.table == 2] == ["234", "570", "32"]


def test_sparse_unruled_column_is_its_own(reader):
    values = np.tile(np.array(VALUES)[:, :3], (2, 1))[:15]
    values[2:, 2] = ""
    draw_page("none", values).save("page.png")
    assert to_grid(digits.read("page.png", reader)) == values.tolist()


def test_strip_is_refused(reader):
    Image.new("L", (6000, 3), 255).save("strip.png")
    assert "one side is over" in digits.read("strip.png", reader)[0].reason


@pytest.mark.slow
def test_page_whose_csv_lacks_a_row_is_refused():
    Path("typed").mkdir()
    draw_page().save("typed/a.png")
    Path("typed/a.csv").write_text("\n".join(map(",".join, VALUES[:6] + VALUES[7:])))
    with pytest.raises(UserError, match="a row or column more or fewer"):
        read_source("typed")
