"""T5 behind the trainer's interface. A document's unscored prefix goes to the encoder, and the rest to the decoder."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from vocab_ray.train.packing import Batch


def _pad_sequences(sequences: list[Tensor], device: torch.device) -> tuple[Tensor, Tensor]:
    ids = pad_sequence(sequences, batch_first=True)
    return ids.to(device), (torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in sequences])[:, None]).to(
        device
    )


class EncoderDecoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder, self.decoder, config = model.encoder, model.decoder, model.config
        self._decoder_start_id = torch.tensor([config.decoder_start_token_id])
        self._scale = config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", False) else 1.0

    def get_input_embeddings(self) -> nn.Module:
        return self.encoder.get_input_embeddings()

    def forward(self, batch: Batch, device: torch.device) -> Tensor:
        """Return the decoder's hidden state before each scored token."""
        embed = self.get_input_embeddings()
        sizes = zip(batch.lengths, batch.scored_lengths, strict=True)
        parts = batch.ids.split([size for length, scored in sizes for size in (length - scored + 1, scored - 1)])
        sources, source_mask = _pad_sequences(list(parts[::2]), device)
        decoder_ids, decoder_mask = _pad_sequences(
            [torch.cat([self._decoder_start_id, part]) for part in parts[1::2]], device
        )
        encoder_states = self.encoder(inputs_embeds=embed(sources), attention_mask=source_mask).last_hidden_state
        hidden = self.decoder(
            inputs_embeds=embed(decoder_ids),
            encoder_hidden_states=encoder_states,
            encoder_attention_mask=source_mask,
            use_cache=False,
        ).last_hidden_state
        return hidden[decoder_mask] * self._scale
