"""What the benchmark trains, and who trains it. On the CPU all is tiny, as a trial."""

from dataclasses import dataclass

from launch import ON_GPU, make_images, make_tokens
from llama_files import LlamaShape
from llama_network import Llama
from networks import Gpt, Mlp, Shape

WARM_UP_STEPS = 10  # as in dshost's samples_per_second
RATE = 3e-4
TRIAL_STEPS, TRIAL_LOG_EVERY = 14, 2

HEADLINE = "dshost"
DSHOST_FLAGS = {
    HEADLINE: ["--replay=on"],
    "dshost-inexact": ["--replay=on", "--cuda.deterministic=false"],
    "dshost-no-replay": ["--replay=off"],
    "dshost-libtorch": ["--replay=off", "--cuda.kernels=libtorch"],
}
# The same LightningModule as Lightning's, under dshost.Trainer with these options.
TRAINER_OPTIONS = {"Trainer": [], "Trainer-replay": ["--replay=on"]}


@dataclass
class Work:
    name: str
    title: str
    contenders: tuple  # the headline, the peer that sets its target, and the rest
    target: float  # of the first's rate over the second's
    steps: int  # over which all losses must agree
    replayed_steps: int  # more, where a replayed step is too short to time otherwise
    batch_size: int
    shape: Shape | LlamaShape | None = None  # of a language model
    precision: str = "fp32"
    log_every: int = 50
    target_mfu: float | None = None

    trial_shape = Shape(1, 32, 2, 16, 101)
    # Whether only one contender at a time fits on the GPU, and its results are too large to write.
    is_large = False

    def __post_init__(self):
        if not ON_GPU:
            self.steps, self.replayed_steps = TRIAL_STEPS, TRIAL_STEPS + 2 * TRIAL_LOG_EVERY
            self.log_every = TRIAL_LOG_EVERY
            self.shape = self.shape and self.trial_shape

    @property
    def clip(self):
        return 1 if self.shape else None

    @property
    def flops_per_sample(self):
        """0 unless the work runs in bf16, whose rate the MFU is of."""
        return self.shape.flops_per_sample() if self.precision == "bf16" else 0

    def steps_of(self, contender):
        replays = "--replay=on" in DSHOST_FLAGS.get(contender, ())
        return self.replayed_steps if replays else self.steps

    def make_network(self):
        return Gpt(self.shape) if self.shape else Mlp()

    def make_data(self, folder):
        """Writes the files that dshost reads, and returns the same as tensors."""
        folder.mkdir(parents=True, exist_ok=True)
        if not self.shape:
            # An epoch is about as long as Fashion-MNIST's.
            return make_images(folder, self.batch_size * min(self.steps, 1000))
        windows = self.batch_size * self.replayed_steps
        return make_tokens(folder / "tokens", windows, self.shape.context, self.shape.vocab)

    def model_flags(self, folder):
        return self.shape.flags(folder / "tokens")

    def flags(self, folder, steps):
        if self.shape:
            job = [*self.model_flags(folder), "--optim.beta2=0.999", "--clip-norm", self.clip]
        else:
            job = ["fashion_mnist", "--model.data", folder, "--sched.name=constant"]
            job += ["--optim.weight-decay=0", "--max-epochs", steps + 1]
        job += ["--data.shuffle=false", "--limit-val-batches=0", f"--optim.lr={RATE}"]
        job += ["--batch-size", self.batch_size, "--precision", self.precision]
        return [*job, "--max-steps", steps, "--log-every", self.log_every]


class LlamaWork(Work):
    trial_shape = LlamaShape(1, 32, 4, 2, 48, 101, lengths=(9, 5, 2))
    is_large = True

    def make_network(self):
        return Llama(self.shape)

    def make_data(self, folder):
        self.shape.write_model(folder / "model")
        # No epoch may end within a run, since that would wait for the GPU.
        return self.shape.write_rows(folder / "rows", 2 * self.batch_size * self.replayed_steps)

    def model_flags(self, folder):
        job = self.shape.flags(folder / "model", folder / "rows")
        return [*job, "--model.scratch", "--model.save-as=bf16"]


SMALL = HEADLINE, "Lightning", "eager", "dshost-no-replay", "dshost-libtorch", *TRAINER_OPTIONS
LARGE = HEADLINE, "torch.compile", "dshost-inexact", "reduce-overhead", *SMALL[1:-1]
WORKS = {
    work.name: work
    for work in (
        Work("mlp", "mlp", SMALL, 10, 2000, 20000, 64),
        Work("gpt", "gpt 4 x 128", SMALL, 5, 400, 3000, 8, Shape(4, 128, 4, 128, 256)),
        Work(
            name="gpt2",
            title="GPT-2 small, bf16",
            contenders=LARGE,
            target=1.15,
            steps=100,
            replayed_steps=100,
            batch_size=8,
            shape=Shape(12, 768, 12, 1024, 50304),
            precision="bf16",
        ),
        LlamaWork(
            name="llama",
            title="Llama 1B, bf16",
            contenders=(HEADLINE, "torch.compile", "dshost-inexact", "eager", "dshost-no-replay"),
            target=1.25,
            target_mfu=0.5,
            steps=40,
            replayed_steps=40,
            batch_size=4,
            # The sizes of Llama 3.2 1B, in rows of 2,048 tokens.
            shape=LlamaShape(16, 2048, 32, 8, 8192, 128256, lengths=(1100, 500, 300, 148)),
            precision="bf16",
            # A row waits for the GPU, so the timed steps begin and end as the peers' do.
            log_every=WARM_UP_STEPS,
        ),
    )
}
