import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from mil_lightning import run
from mil_lightning.report import page as report_page
from tests.helpers import experiment_file, read_rows, write_rows

SLIDE, CLASS, CENTER = "<script>alert(1)<", "=1+1</script><b>$x^", "<img src=x>"


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page, trouble = browser.new_page(viewport={"width": 1400, "height": 1200}), []
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(str(error)))
        page.on("dialog", lambda dialog: trouble.append("dialog") or dialog.dismiss())
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request.url))
        yield page
        browser.close()
    assert trouble == []


def test_the_controls_work(page, finished):
    page.goto(finished.report.as_uri())
    table, rows = finished.predictions, page.locator("#rows tr")
    expect(page.locator(".card strong").first).to_have_text(f"{finished.metrics['slide']['auroc']:.3f}")
    expect(rows).to_have_count(24)
    page.get_by_role("button", name="p(tumor)").click()
    expect(rows.first).to_contain_text(table.slide_id[table.p_tumor.idxmin()])
    page.fill("#filter", "slide_007")
    rows.click()
    expect(page.locator("#name")).to_contain_text("slide_007: labelled tumor")
    expect(page.locator("#outline")).to_be_visible()
    page.uncheck("#show-outline")
    expect(page.locator("#outline")).to_be_hidden()
    page.fill("#opacity", "0.2")
    expect(page.locator("#heat")).to_have_css("opacity", "0.2")
    microns = float(page.inner_text("#ruler").removesuffix(" µm"))
    slide_width = page.locator("#thumbnail").bounding_box()["width"]
    assert microns / page.locator("#ruler").bounding_box()["width"] == pytest.approx(384 * 0.5 / slide_width, rel=0.01)
    page.hover("#map")
    page.mouse.wheel(0, -100)
    expect(page.locator("#map")).not_to_have_attribute("viewBox", "0 0 384 384")
    page.locator("#top button").first.click()
    expect(page.locator("#marker")).to_have_attribute("width", "32")
    page.click("#reset")
    expect(page.locator("#map")).to_have_attribute("viewBox", "0 0 384 384")


def test_users_text_stays_text_and_later_heatmaps_load_on_demand(page, cohort, tmp_path, monkeypatch):
    monkeypatch.setattr(report_page, "_INLINE_BYTES", 0)
    rows = read_rows(cohort / "labels.csv")
    (cohort / "slides" / "slide_023.tif").rename(cohort / "slides" / f"{SLIDE}.tif")
    rows[23] |= {"slide_id": SLIDE, "center": CENTER}
    write_rows(cohort / "labels.csv", [row | {"label": row["label"].replace("tumor", CLASS)} for row in rows])
    results = run(experiment_file(tmp_path, cohort))
    page.goto(results.report.as_uri())
    page.get_by_role("cell", name=SLIDE).click()
    expect(page.locator("#name")).to_contain_text(f"{SLIDE}: labelled {CLASS}")
    expect(page.locator("#ticks")).to_contain_text(f"Probability of {CLASS}")
    expect(page.locator("b, img[src=x]")).to_have_count(0)
    assert {row["label"] for row in read_rows(results.folder / "predictions.csv")} == {"normal", f"'{CLASS}"}
