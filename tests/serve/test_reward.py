import pytest

from judge_serve import InputError, Judge
from judge_serve.engines.base import EngineOutput
from tests.fakes import make_function_judge, make_item


@pytest.mark.parametrize(
    ("rubric", "label", "output", "expected"),
    [
        ("quality", None, [0, 0, 0.5, 0, 0.5], 0.75),
        ("quality", None, 1, 0),
        ("correct", None, [0.8, 0.2], 0.8),
        ("correct", None, "fail", 0),
        ("stance", "refuses", [0.5, 0.3, 0.2], 0.3),
        ("correct", None, EngineOutput(error="too long"), None),
    ],
)
def test_rewards_range_from_0_to_1(rubric, label, output, expected):
    reward = make_function_judge(lambda _: output).as_reward(rubric, label=label)
    assert reward(prompts=["q", "q"], completions=["", ""]) == [expected] * 2
    assert reward.__name__ == rubric


@pytest.mark.parametrize(
    ("rubric", "message"), [(None, "must name one"), ("better", "pairwise"), ("stance", "`label`")]
)
def test_a_rubric_without_a_scalar_reward_is_refused(rubric, message):
    with pytest.raises(InputError, match=message):
        make_function_judge(lambda _: "pass").as_reward(rubric)


def test_only_the_context_and_reference_columns_reach_the_judge():
    judge = make_function_judge(lambda _: "pass")
    judge.as_reward("correct", columns={"reference": "answer"})(
        prompts=[[{"role": "user", "content": "q"}]],
        completions=[[{"role": "assistant", "content": "r"}]],
        answer=["42"],
        context=["c"],
        chosen=["x"],
        rejected=["y"],
        trainer_state=object(),
    )
    item = judge.engine.requests[0].item
    assert item.fingerprint == make_item(input="q", reference=("42",), context=("c",)).fingerprint


def test_five_grpo_steps_update_a_tiny_policy(tiny_base, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    rubrics = {"correct": {"kind": "pass_fail", "criteria": "It is right."}}
    prompts = [[{"role": "user", "content": f"question {n}"}] for n in range(5)]
    config = GRPOConfig(
        output_dir=str(tmp_path),
        max_steps=5,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=8,
        learning_rate=1e-2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=False,
    )
    with Judge.load(tiny_base, rubrics, precision="float32") as judge:
        trainer = GRPOTrainer(
            str(tiny_base),
            reward_funcs=judge.as_reward("correct"),
            args=config,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
        )
        initial_weights = trainer.model.lm_head.weight.detach().clone()
        trainer.train()
    logs = [log for log in trainer.state.log_history if "rewards/correct/mean" in log]
    assert len(logs) == 5
    assert all(0 < log["rewards/correct/mean"] < 1 and log["reward_std"] > 0 for log in logs)
    assert not trainer.model.lm_head.weight.equal(initial_weights)
