import pytest

import tcompile as tc


def test_a_script_that_asks_first_stays_on_the_cpu():
    assert not tc.cuda.is_available() and tc.cuda.device_count() == 0
    tc.cuda.empty_cache()
    with pytest.raises(RuntimeError, match="is_available"):
        tc.cuda.synchronize()


def test_seeding_gpus_leaves_the_cpu_generator_alone():
    tc.manual_seed(1)
    expected = tc.rand(3).tolist()
    tc.manual_seed(1)
    tc.cuda.manual_seed(2)
    tc.cuda.manual_seed_all(2)
    assert tc.rand(3).tolist() == expected


def test_the_older_spelling_of_amp_imports():
    from tcompile.cuda.amp import GradScaler

    assert GradScaler is tc.cuda.amp.GradScaler and not GradScaler(enabled=False).is_enabled()
