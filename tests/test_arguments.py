"""Options from flags and from YAML."""

from dataclasses import asdict, fields

import pytest
import yaml

from engine.commands import demo
from engine.commands.arguments import FOREIGN_NAMES, parse
from engine.config import LaunchOptions, Options, PlanOptions
from engine.errors import UserError


def given(line):
    return parse(Options, line.split(), "train")


def read(line):
    return Options(**given(line))


def refusal(line):
    with pytest.raises(UserError) as caught:
        read(line)
    return str(caught.value)


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Writes run.yaml, and returns the flag that names it."""
    monkeypatch.chdir(tmp_path)

    def write(text):
        (tmp_path / "run.yaml").write_bytes(text.encode())
        return "--config run.yaml"

    return write


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {}),
        ("--lora_r 8 --lora-alpha=4", {"lora_r": 8, "lora_alpha": 4}),
        ("--output-dir=my-run", {"output_dir": "my-run"}),
        ("--output_dir 007", {"output_dir": "007"}),
        ("--learning_rate 1e-4", {"learning_rate": 0.0001}),
        ("--train_on_inputs --seed 1", {"train_on_inputs": True, "seed": 1}),
        ("--shuffle false --random-weights True", {"shuffle": False, "random_weights": True}),
        ("--quantization none", {"quantization": "none"}),
        ("--num_stages 2 --schedule 1f1b", {"num_stages": 2, "schedule": "1f1b"}),
        ("--micro_batch_tokens auto", {"micro_batch_tokens": "auto"}),
        ("--partition 19,13", {"partition": "19,13"}),
        ('--device_map {"model":0}', {"device_map": {"model": 0}}),
        ("--local_rank=1 --local-rank 1", {}),
    ],
)
def test_flags(line, expected):
    assert given(line) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {}),
        ("# nothing yet\n", {}),
        ("lora_r: 8\nlora-alpha: 4", {"lora_r": 8, "lora_alpha": 4}),
        ("\ufefflora_r: 8\r\noutput_dir: é\r\n", {"lora_r": 8, "output_dir": "é"}),
        ("learning_rate: 1e-4", {"learning_rate": 0.0001}),
        ("shuffle: no", {"shuffle": False}),
        ("quantization: none", {"quantization": "none"}),
        ("partition: 19,13", {"partition": "19,13"}),
        ("partition: [19, 13]", {"partition": "19,13"}),
        ("max_memory: {0: 22GiB, 1: 10GiB}", {"max_memory": {0: "22GiB", 1: "10GiB"}}),
        ("device_map: {model.layers.0: 1}", {"device_map": {"model.layers.0": 1}}),
    ],
)
def test_yaml(config, text, expected):
    assert given(config(text)) == expected


@pytest.mark.parametrize("text", ["2024", "1.10", "0123456", "no", "12:30", "2024-01-01"])
def test_yaml_text_stays_as_written(config, text):
    assert given(config(f"model_revision: {text}")) == {"model_revision": text}


def test_a_blank_yaml_value_leaves_the_default(config):
    assert read(config("".join(f"{option.name}:\n" for option in fields(Options)))) == Options()


def test_saved_options_read_back(config):
    options = Options(
        output_dir="1.10",
        learning_rate=1e-5,
        lora_target_modules=["q_proj", "v_proj"],
        max_memory={0: "22GiB", 1: 2**33},
        shuffle=False,
    )
    assert read(config(yaml.safe_dump(asdict(options)))) == options


@pytest.mark.parametrize("line", ["{} --lora_r 16 --shuffle", "--lora_r 16 --shuffle {}"])
def test_flags_win_wherever_they_stand(config, line):
    """The flags repeat the defaults, and must still count as given."""
    flag = config("lora_r: 4\nshuffle: false\nseed: 7")
    assert given(line.format(flag)) == {"lora_r": 16, "shuffle": True, "seed": 7}


def test_lists(config):
    expected = ["q_proj", "v_proj"]
    for value in ("q_proj v_proj", "q_proj,v_proj", "q_proj, v_proj"):
        assert read(f"--lora_target_modules {value} --seed 1").lora_target_modules == expected
    for value in ("[q_proj, v_proj]", "\n- q_proj\n- v_proj", "q_proj v_proj", "q_proj,v_proj"):
        assert read(config(f"lora_target_modules: {value}")).lora_target_modules == expected
    flag = config("lora_target_modules: all-linear")
    assert read(flag).lora_target_modules == ["all-linear"]
    assert read(f"--lora_target_modules o_proj {flag}").lora_target_modules == ["o_proj"]


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("learning_rat", "Did you mean learning_rate?"),
        ("lora", "Did you mean lora_r?"),
        ("max-seq-length", "Did you mean max_length?"),
        ("lora_rank", "Did you mean lora_r?"),
        ("warmup_ratio", "Did you mean warmup_steps?"),
        ("gradient_checkpointing", "Did you mean recompute?"),
        ("zebra", "--help lists them."),
    ],
)
def test_unknown_and_foreign_names(config, name, hint):
    message = f"There is no option {name}. {hint}"
    assert refusal(f"--{name} 1") == refusal(f"--{name}=1") == message
    assert refusal(config(f"{name}: 1")) == f"run.yaml: {message}"


def test_foreign_names_lead_to_ours():
    ours = {option.name for option in fields(Options)}
    assert set(FOREIGN_NAMES.values()) <= ours
    assert not FOREIGN_NAMES.keys() & ours


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("lora_r", "many", "a whole number"),
        ("lora_r", "1.5", "a whole number"),
        ("max_steps", "many", "a whole number"),
        ("learning_rate", "1,5", "a number"),
        ("shuffle", "maybe", "true or false"),
        ("optim", "lion", "adamw or adamw_8bit or sgd"),
        ("num_stages", "two", "a whole number or auto"),
    ],
)
def test_wrong_types(config, name, value, kind):
    message = f"{name} must be {kind}, not {value}."
    assert refusal(f"--{name} {value}") == message
    assert refusal(config(f"{name}: {value}")) == f"run.yaml: {message}"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--lora_r 0", "lora_r must be at least 1, not 0."),
        ("--max_steps -1", "max_steps must be at least 1, not -1."),
        ("--num_stages 0", "num_stages must be at least 1, not 0."),
        ("--learning_rate nan", "learning_rate must be"),
        ("--learning_rate inf", "learning_rate must be"),
        ("--lora_dropout 1", "lora_dropout must be below 1"),
        ("--val_set_size 1.5", "val_set_size must be a whole number or a share below 1"),
        ("--num_train_epochs 0", "num_train_epochs must be above 0."),
        ("--lora_target_modules ,", "lora_target_modules is empty"),
        ("--lora_r", "--lora_r: expected one argument"),
        ("lora_r=8", "unrecognized arguments: lora_r=8"),
    ],
)
def test_wrong_values(line, message):
    assert message in refusal(line)


def test_unreadable_config(config):
    assert refusal("--config x.yaml") == "config: cannot read x.yaml: No such file or directory."
    assert refusal(config("- lora_r")) == "config: run.yaml must hold lines of `option: value`."
    assert "line 2" in refusal(config("seed: 1\nlora_r: 8: 9"))
    assert refusal(config("output_dir: 2024-13-45")).startswith("config: cannot read run.yaml")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", 32),
        ("--batch_size 10", 10),
        ("--per_device_train_batch_size 3", 6),
        ("--gradient_accumulation_steps 4", 8),
        ("--per_device_train_batch_size 3 --gradient_accumulation_steps 4", 24),
    ],
)
def test_examples_per_step_on_two_gpus(line, expected):
    assert read(line).examples_per_step(2) == expected


@pytest.mark.parametrize("name", ["per_device_train_batch_size", "gradient_accumulation_steps"])
def test_the_batch_is_given_one_way(config, name):
    assert "but not both" in refusal(f"--batch_size 8 --{name} 2")
    assert "but not both" in refusal(f"--batch_size 8 {config(f'{name}: 2')}")


@pytest.mark.parametrize("kind", [Options, LaunchOptions, PlanOptions])
def test_help_lists_every_option(capsys, kind):
    with pytest.raises(SystemExit) as caught:
        parse(kind, ["--help"], "stagetune it")
    text = capsys.readouterr().out
    assert caught.value.code == 0
    assert text.startswith("usage: stagetune it [options]")
    assert [option.name for option in fields(kind) if f"--{option.name} " not in text] == []
    assert "local_rank" not in text


def test_the_demo_yields_to_options_and_takes_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "demo-1").mkdir(parents=True)
    options = demo.options(given("--per_device_train_batch_size 2 --learning_rate 0.5"))
    assert options.output_dir == "runs/demo-2"
    assert (options.examples_per_step(2), options.learning_rate) == (4, 0.5)
