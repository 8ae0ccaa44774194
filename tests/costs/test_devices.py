"""The shipped devices: their names, their profiles, and what they lack."""

import pytest

from harness.costs.device import named_device, shipped, shipped_device
from harness.costs.generations import generation_of
from harness.costs.model.profile import profile_of
from harness.spec.devices import plain_name
from support import SMALL, command, small_llama, spec_of, write_spec


def test_no_name_stands_for_two_devices():
    names = [
        name
        for device in shipped().values()
        for name in set(map(plain_name, (device.name, *device.aliases, *device.driver_names)))
    ]
    assert len(names) == len(set(names))


@pytest.mark.parametrize("name", [name for name in shipped() if not name.startswith("mi")])
def test_a_cuda_devices_rate_follows_from_its_multiprocessors_at_a_real_clock(name):
    device = shipped()[name]
    generation = generation_of(device.capability, " ".join(device.driver_names))
    assert generation.architecture == device.architecture
    tensor_flops = generation.tensor_flops / {"a10g": 2, "h20": 4}.get(name, 1)  # they are cut down
    assert 1.2 < device.tflops * 1e3 / device.processors / tensor_flops < 2.7  # GHz


@pytest.mark.parametrize("name", [name for name, device in shipped().items() if device.like])
def test_a_borrowed_profile_is_of_the_same_architecture_and_is_passed_on(name):
    device, lender = shipped()[name], shipped()[shipped()[name].like]
    mine = named_device(spec_of(**small_llama(devices={"mine": {"like": name}})), "mine")
    assert device.architecture == lender.architecture
    assert profile_of(lender).fits
    assert profile_of(device) is profile_of(mine) is profile_of(lender)


def test_a_plan_says_that_its_profile_is_borrowed():
    path = write_spec(**small_llama(mesh={"device": "h800"}))
    assert "That of h100-sxm-80gb is scaled" in command("plan", path, "--no-report").out


@pytest.mark.parametrize(("devices", "gb_per_s"), [(2, 300), (4, 64)])
def test_a_bridge_joins_only_two_cards(devices, gb_per_s):
    spec = spec_of(**small_llama(mesh={"devices_per_node": devices}))
    assert named_device(spec, "h100-nvl").link_gb_per_s == gb_per_s


@pytest.mark.parametrize("verb", ["plan", "validate"])
def test_a_t4_refuses_bf16(verb):
    path = write_spec(**small_llama(train={"dtype": "bf16"}, mesh={"device": "Tesla T4"}))
    status, _, err = command(verb, path)
    assert (status, 'train.dtype: t4 has no bf16.\n  Set dtype = "fp16"' in err) == (2, True)
    assert not shipped_device("t4").fp8_tflops


@pytest.mark.parametrize("model", [SMALL, {"preset": "llama2_7b", "layers": 1}])
def test_a_t4_trains_in_fp16_unless_the_spec_says_otherwise(model):
    path = write_spec(model=model, train={"seq": 32, "global_batch": 2}, mesh={"device": "t4"})
    assumed = command("plan", path, "--json", "--no-report").json
    stated = command("plan", path, "--json", "--no-report", "--set", "train.dtype=fp16").json
    assert (assumed["assumed"]["train.dtype"], assumed["plans"]) == ("fp16", stated["plans"])
    assert command("validate", path, "--resolved", "--json").json["train"]["dtype"] == "fp16"
