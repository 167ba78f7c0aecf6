import json

import pytest

from tests.released import golden


@pytest.mark.parametrize("name", golden.CASES)
def test_seeded_batches_are_those_of_the_first_release_byte_for_byte(name):
    assert golden.measure(name) == json.loads(golden.FILE.read_text())[name]
