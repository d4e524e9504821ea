import json

import pytest

from tests.contract.public_names import RELEASED_NAMES_PATH, list_public_names

RELEASED_NAMES = json.loads(RELEASED_NAMES_PATH.read_text())


@pytest.mark.parametrize("category", RELEASED_NAMES)
def test_released_names_still_exist(category):
    released, current = RELEASED_NAMES[category], list_public_names()[category]
    assert released.keys() <= current.keys()
    for name, members in released.items():
        # Order matters to positional arguments and to the constructors of generated clients.
        expected = members.split()
        assert [member for member in current[name].split() if member in expected] == expected, name
