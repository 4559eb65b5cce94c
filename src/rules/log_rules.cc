#include "rules/rule_text.h"

namespace whynan::rules {

std::vector<RuleText> log_rule_texts() {
  return {
      {"config/temporary-model-folder", "checkpoints go to a temporary folder", R"(
A TensorFlow Estimator without a model folder makes a temporary one. The Object
Detection API's model_main.py takes --model_dir, and accepts the older scripts'
--train_dir without using it. Checkpoints and event files are then lost with the
temporary folder, and a checkpoint in the folder that you named is never read.
This does not by itself make the loss NaN.

To confirm it, look for "Using temporary folder as model directory" in the log.

Pass --model_dir, and name pretrained weights in `fine_tune_checkpoint`.
)"},
      {"config/unasked-resume", "a failed run went on from an old checkpoint by itself", R"(
Estimators, TF-Slim and TAO resume from the newest checkpoint in the model
folder without being told to. The run then has the old weights, which may be
ruined already, and is past its warm-up. Changes to the pretrained weights or to
the start of the schedule have no effect. It is reported only for a failed run.

To confirm it, see whether the first step in the log is above 0.

To start again, use an empty model folder. If you meant to resume, check that
checkpoint with `whynan check`.
)"},
      {"error/out-of-memory", "the run ended because memory ran out", R"(
The log shows that the accelerator, the host or the loader's shared memory was
exhausted. This is no numeric failure. The errors of the other processes, such
as timeouts, only follow from it.

To confirm it, watch the memory during a run. If it grows from step to step,
something keeps tensors alive, such as a list of losses with their graphs. If it
jumps, one sample is far larger than the rest.

Lower the batch size and accumulate gradients. For the host, use fewer loader
workers; in a container, raise --shm-size.
)"},
      {"error/run-crashed", "a log ends with an error that has no known numeric cause", R"(
The log ends with an exception or a signal, and shows no NaN, infinity or bad
label that explains it. Of several errors, the finding gives the earliest that
does not merely follow from another process's end, and folds the rest under it.
A job that the scheduler ended at its time limit gets only a warning.

To confirm it, read the log from the line that the report quotes.

Fix that error. If it may come from the data or the config, give those to
`whynan check` together with the log.
)"},
      {"error/silent-process", "a process failed, and the log has only the consequences", R"(
"Horovod has been shut down", NCCL timeouts, closed connections and a launcher's
summary all say that some other process stopped taking part. That process
crashed, was killed or hung, and its own words are not in this log. The rank
that torchrun or mpirun names is the first to exit, which is often a victim.

To confirm it, find the rank that does not report a timeout, and read its output
and the system log of its host. A hang often comes from ranks that run different
numbers of steps, as when one alone skips a batch with a NaN loss.

Keep each rank's output (torchrun --tee 3, mpirun --tag-output, srun --label),
and give all of it to `whynan check`.
)"},
      {"flaky/hardware-fault", "a device reported a fault of its own hardware", R"(
The driver reported an uncorrectable memory or link error, or lost the device.
Results from shortly before it may be wrong too. The model and the data are not
at fault.

To confirm it, look for Xid lines in the host's system log, and run
`nvidia-smi -q -d ECC,ROW_REMAPPER`.

Take the device out of the job, and resume from an earlier checkpoint.
)"},
      {"mismatch/device-check", "a device's own check shows wrong outputs", R"(
mvNCCheck ran the model on the device and on the host, and the outputs differ.
Its "accuracy" figures are errors, in percent of the largest expected value. An
error below 10% is only a warning, as rounding to float16 can give that much.
With NaN in the output, "wrong values: 0.0%" means nothing.

The log does not tell which node fails. To find it, run `whynan precision` on
the model, or repeat the check with -on at earlier nodes.

If the error grows with training, values inside the network grow towards the
limit of float16: check that batch norm's statistics are updated, and that the
graph is exported for inference.
)"},
  };
}

}  // namespace whynan::rules
