from semidet.config.train_config import TrainConfig
from tools.generate_settings_reference import PAGE_PATH, generate_page


def test_settings_page_is_up_to_date():
    assert PAGE_PATH.read_text("utf-8") == generate_page(), "Run python -m tools.generate_settings_reference"


def test_every_setting_has_one_row_and_a_description():
    page = generate_page()
    for key, field in TrainConfig.model_fields.items():
        assert page.count(f"\n| `{key}` |") == 1, key
        assert field.description, key
