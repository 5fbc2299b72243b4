"""The example's page, in a real browser."""

import shutil

import numpy as np
import pytest
from support.pictures import expected_cartoon, opened, saved, scene
from support.service_process import serving

pytestmark = pytest.mark.slow

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
def test_a_person_can_cartoon_a_picture():
    pixels, errors = scene(120, 200), []
    with serving("examples.service", "--port", "0") as server, playwright.sync_playwright() as run:
        page = run.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"]).new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.url)

        def choose(name, data):
            with page.expect_file_chooser() as chooser:
                page.get_by_text("Choose a PNG or JPEG").click()
            chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": data})

        def expect_status(text):
            playwright.expect(page.get_by_role("status")).to_contain_text(text, timeout=30_000)

        cartoon = page.get_by_alt_text("Your picture as a cartoon")
        choose("scene.png", saved(pixels))
        expect_status("scene.png took")
        playwright.expect(cartoon).to_have_js_property("naturalWidth", 200)
        with page.expect_download() as download:
            page.get_by_text("Save it").click()
        assert download.value.suggested_filename == "cartoon-scene.png"
        result = opened(download.value.path().read_bytes())
        np.testing.assert_array_equal(result, expected_cartoon(pixels))

        choose("<i>notes.png", b"hello")
        expect_status("<i>notes.png: This is not a PNG or JPEG file.")
        playwright.expect(cartoon).to_be_hidden()

        server.process.terminate()
        server.process.wait(30)
        choose("scene.png", saved(pixels))
        expect_status("The service did not answer.")
    assert errors == []
