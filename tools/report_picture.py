"""Take a screenshot of the top of a run's report, with the chromium on the PATH.

semidet demo --out runs/demo && python -m tools.report_picture runs/demo docs/images/report.png
"""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

from semidet.report import write_report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1040, "height": 800}, device_scale_factor=1.5)
        page.goto(write_report(options.run.absolute()).as_uri())
        model_section_box = page.locator("#model").bounding_box()
        clip_region = {"x": 0, "y": 0, "width": 1040, "height": model_section_box["y"]}
        page.screenshot(path=options.picture, full_page=True, clip=clip_region)


if __name__ == "__main__":
    main()
