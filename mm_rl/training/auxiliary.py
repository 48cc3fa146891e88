"""Building the critic and the teachers on one rank. All ranks build them together."""

from dataclasses import replace

from mm_rl.checkpoint.formats import open_weights
from mm_rl.checkpoint.source import WeightSource
from mm_rl.config.roles import ActorConfig
from mm_rl.config.settings.model import LoraSettings
from mm_rl.data.image_format import ImageFormat
from mm_rl.models.architecture import Architecture
from mm_rl.models.auxiliary import Auxiliary, find_critic, find_teachers, layout_changes
from mm_rl.models.layers.model import VisionLanguageModel
from mm_rl.models.layers.value_model import ValueModel
from mm_rl.planning.layout import stage_layers
from mm_rl.platform.base import Platform
from mm_rl.platform.kernels import Kernels
from mm_rl.platform.patches.megatron_weight_gradients import fused_weight_gradients
from mm_rl.training import state
from mm_rl.training.critic import Critic
from mm_rl.training.image_features import ImageFeatures
from mm_rl.training.logprobs import policy_distribution
from mm_rl.training.offload import Offloader
from mm_rl.training.sharded_model import ShardedModel
from mm_rl.training.startup import select_kernels
from mm_rl.training.teacher import TeacherHead, Teachers


class AuxiliaryBuilder:
    def __init__(self, config: ActorConfig, actor: Architecture, images: ImageFormat, platform: Platform) -> None:
        """`actor` and `images` are the actor's architecture and image format."""
        self._config, self._actor, self._images, self._platform = config, actor, images, platform
        self.warnings: list[str] = []

    def teachers(self) -> Teachers:
        """Each is offloaded before the next is built."""
        models = {}
        for teacher in find_teachers(self._config):
            config, model = self._own_config(teacher, self._config), teacher.architecture
            weights = open_weights(teacher.weights_folder(), model)
            module, kernels = self._load(VisionLanguageModel, model, config, weights)
            offloader = Offloader(self._platform, module.requires_grad_(False).parameters())
            offloader.offload()
            distribution = policy_distribution(config, model, kernels, self._platform.device, self._actor)
            models[str(teacher.settings.weights)] = (
                ShardedModel(module, model, config, self._features(teacher), active=offloader.onloaded),
                TeacherHead(distribution, config.distillation.candidates),
            )
        return Teachers(models, self._config.token_budgets["reference"])

    def critic(self, weights: WeightSource | None) -> Critic | None:
        if (found := find_critic(self._config, self._actor)) is None:
            return None
        assert weights is not None
        config = self._own_config(found, self._config.for_critic())
        module, kernels = self._load(ValueModel, found.architecture, config, weights)
        if "weight_gradient" in kernels.fused:
            fused_weight_gradients(module, kernels.weight_gradient)
        critic = Critic(ShardedModel(module, found.architecture, config, self._features(found)), config)
        self.warnings += critic.optimizer.ddp.warnings
        return critic

    def _own_config(self, model: Auxiliary, config: ActorConfig) -> ActorConfig:
        layout = replace(config.layout, **layout_changes(model.architecture, self._actor))
        return replace(config, model=model.settings, lora=LoraSettings(), layout=layout)

    def _load(
        self, kind: type[VisionLanguageModel], model: Architecture, config: ActorConfig, weights: WeightSource
    ) -> tuple[VisionLanguageModel, Kernels]:
        # The kernels are checked again, at this model's sizes.
        kernels, warnings = select_kernels(config, model, self._platform)
        self.warnings += warnings
        module = kind(model, config.model, config.layout, stage_layers(config.layout, model), kernels)
        state.load_weights(module, weights)
        return module, kernels

    def _features(self, model: Auxiliary) -> ImageFeatures:
        encoder = model.encoder(self._config)
        images = encoder.image_format if encoder else self._images
        return ImageFeatures(images, model.settings, self._platform.device, is_actors=False)
