import attrs
import pytest

from routefit_core import BadInput
from routefit_core.errors import as_number, at_least, is_count


def test_a_count_is_a_positive_whole_number_that_json_holds_exactly():
    assert [value for value in (0, 1, True, 1.0, "1", 2**53, 2**53 + 1) if is_count(value)] == [1, 2**53]
    assert [as_number(value) for value in (8.0, 8.5, "9" * 15, "9" * 16)] == [8, 8.5, 10**15 - 1, "9" * 16]


@pytest.mark.parametrize("wrong", [1, 2.0, True])
def test_a_setting_s_minimum_is_allowed_and_its_error_names_it(wrong):
    setting = attrs.make_class("Setting", {"size": attrs.field(validator=at_least(2))})
    assert setting(2).size == 2
    with pytest.raises(BadInput, match=f"^size must be a whole number of at least 2, not {wrong}$"):
        setting(wrong)
