"""Where in a model the tokens go in, and where its last hidden states come out."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from safepad.model.objective import GENERATING
from safepad.model.structure import embedding_layers, is_transformers_model, task_of, unwrap


@dataclass(frozen=True)
class Parts:
    #: The module that a loop calls with a batch.
    entry: Any
    #: It makes the last hidden states. None for a model that does not write text.
    backbone: Any = None
    embedding: Any = None
    #: The output layer of a model that is not from transformers. Its input is those states.
    last: Any = None

    @property
    def output_layer(self) -> Any:
        """It is looked up each time, since PEFT and resizing replace it."""
        return self.last or embedding_layers(unwrap(self.entry))[1]

    @property
    def trains_head(self) -> bool:
        return any(weight.requires_grad for weight in self.output_layer.parameters())

    def copy_of_early_weights(self) -> list[tuple[Tensor, Tensor]]:
        """An optimizer that steps during the backward pass reaches the output layer before the
        gradient can be read. A run that is stopped gets these copies back.
        """
        weights = self.output_layer.parameters() if self.backbone is not None else ()
        stepped = [weight for weight in weights if weight._post_accumulate_grad_hooks]
        return [(weight, weight.detach().to("cpu", copy=True)) for weight in stepped]


def language_model_in(model: Any) -> Any:
    """The model that is trained, inside DDP, `torch.compile`, a LightningModule or an actor.

    A PEFT model stays as it is. A frozen reference model beside it is passed over.
    """
    found = [
        module
        for module in model.modules()
        if hasattr(type(module), "get_base_model") or hasattr(type(module), "can_generate")
    ]
    trained = [one for one in found if any(weight.requires_grad for weight in one.parameters())]
    return next(iter(trained or found), unwrap(model))


def parts_of(model: Any, vocabulary: int) -> Parts:
    entry = language_model_in(model)
    plain = unwrap(entry)
    if not is_transformers_model(plain):
        return _parts_of_plain_module(plain, vocabulary)
    embedding, head = embedding_layers(plain)
    if task_of(plain) not in GENERATING or embedding is None or head is None:
        return Parts(entry)
    if plain.config.is_encoder_decoder:
        return Parts(entry, plain.get_decoder(), embedding)
    # `base_model` will not do: Llama 4's is the whole model, and OPT calls only its decoder.
    backbone = next(one for one in _holders(plain, embedding) if head not in one.modules())
    return Parts(entry, getattr(backbone, "decoder", backbone), embedding)


def _parts_of_plain_module(model: Any, vocabulary: int) -> Parts:
    layers = list(model.modules())
    tables = [one for one in layers if isinstance(one, nn.Embedding)]
    tables = [one for one in tables if one.num_embeddings >= vocabulary]
    heads = [one for one in layers if isinstance(one, nn.Linear) and one.out_features >= vocabulary]
    if not tables or not heads:
        return Parts(model)
    *_, innermost = (one for one in _holders(model, tables[0]) if heads[-1] in one.modules())
    return Parts(innermost, innermost, tables[0], heads[-1])


def _holders(model: Any, layer: Any) -> list[Any]:
    """The modules that hold `layer`, from the outside in."""
    return [module for module in model.modules() if layer in module.modules()]
