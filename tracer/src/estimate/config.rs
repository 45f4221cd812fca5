//! Reads the shape of the KV cache from a Hugging Face `config.json`, under each family's own names.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::Shape;

const NESTED: [&str; 3] = ["text_config", "llm_config", "language_config"];
const LAYERS: [&str; 6] =
    ["num_decoder_layers", "decoder_layers", "num_hidden_layers", "n_layer", "n_layers", "num_layers"];
const HEADS: [&str; 5] = ["decoder_attention_heads", "num_attention_heads", "n_head", "n_heads", "num_heads"];
const KV_HEADS: [&str; 5] =
    ["num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads", "attn_config/kv_n_heads"];
const HEAD_SIZE: [&str; 3] = ["head_dim", "kv_channels", "d_kv"];
const HIDDEN_SIZE: [&str; 4] = ["hidden_size", "n_embd", "n_embed", "d_model"];
const POSITIONS: [&str; 5] =
    ["max_position_embeddings", "n_positions", "max_target_positions", "max_seq_len", "seq_length"];

/// Fields of models whose layers differ from each other, or keep a state that is not keys and values.
const UNMODELLED: [&str; 10] = [
    "state_size",
    "mamba_d_state",
    "ssm_state_size",
    "layers_block_type",
    "block_types",
    "block_configs",
    "hybrid_override_pattern",
    "full_attention_interval",
    "linear_attn_config",
    "global_head_dim",
];
const ENCODERS: [&str; 9] =
    ["bert", "roberta", "xlm-roberta", "distilbert", "modernbert", "deberta-v2", "mpnet", "electra", "vit"];
/// Families in which `sliding_window` holds for every layer.
const ALL_SLIDING: [&str; 4] = ["mistral", "mixtral", "phi3", "starcoder2"];
const BY_HAND: &str = "give --layers, --kv-heads and --head-size";

/// What the user says in place of the config.
#[derive(Clone, Copy, Default)]
pub struct Overrides {
    pub layers: Option<u32>,
    pub kv_heads: Option<u32>,
    pub head_size: Option<u32>,
}

impl Overrides {
    /// None unless they say everything.
    pub fn shape(self) -> Option<Shape> {
        let head_elements = 2 * u64::from(self.head_size?);
        Some(Shape { layers: self.layers?, kv_heads: self.kv_heads?, head_elements, ..Shape::default() })
    }
}

pub struct Config {
    whole: Value,
    /// The language model's own part.
    text: Value,
}

impl Config {
    pub fn new(whole: Value) -> Result<Self> {
        ensure!(whole.is_object(), "it is not a JSON object; give the model's own config.json");
        let text = NESTED.iter().map(|name| &whole[name]).find(|part| part.is_object()).unwrap_or(&whole);
        Ok(Self { text: text.clone(), whole })
    }

    fn field(&self, name: &str) -> Option<&Value> {
        self.text.pointer(&format!("/{name}")).filter(|value| !value.is_null())
    }

    fn switch(&self, name: &str) -> Result<Option<bool>> {
        let read = |value: &Value| {
            value.as_bool().with_context(|| format!("{name} is {value}; write true or false"))
        };
        self.field(name).map(read).transpose()
    }

    /// The first of these fields that is set.
    fn count(&self, names: &[&str]) -> Result<Option<u32>> {
        self.number(names, 1)
    }

    fn number(&self, names: &[&str], least: u32) -> Result<Option<u32>> {
        let read = |(name, value): (&&str, &Value)| {
            let is_valid =
                |number: &f64| number.fract() == 0.0 && (least.into()..=u32::MAX.into()).contains(number);
            let number = value.as_f64().filter(is_valid).map(|number| number as u32);
            number.with_context(|| {
                format!("{name} is {value}; write a whole number from {least} up, without quotes")
            })
        };
        names.iter().find_map(|name| Some((name, self.field(name)?))).map(read).transpose()
    }

    fn family(&self) -> &str {
        self.text["model_type"].as_str().unwrap_or_default()
    }

    pub fn max_context_tokens(&self) -> Result<Option<u32>> {
        self.count(&POSITIONS)
    }

    /// The cache is in the type that the model computes in, however its weights are quantised.
    pub fn element_bytes(&self, notes: &mut Vec<String>) -> Result<u64> {
        let fields =
            [&self.text, &self.whole].into_iter().flat_map(|part| [&part["dtype"], &part["torch_dtype"]]);
        let Some(dtype) = fields.into_iter().find(|value| !value.is_null()) else {
            notes.push(
                "The config names no type, so the cache is float32; --cache-type changes that.".to_owned(),
            );
            return Ok(4);
        };
        match dtype.as_str().unwrap_or_default().trim().trim_start_matches("torch.") {
            "float32" => Ok(4),
            "float16" | "bfloat16" => Ok(2),
            _ => bail!("its type, {dtype}, does not say what the cache is kept in; give --cache-type"),
        }
    }

    pub fn is_quantised(&self) -> bool {
        [&self.text, &self.whole].iter().any(|part| part["quantization_config"].is_object())
    }

    pub fn shape(&self, overrides: Overrides, notes: &mut Vec<String>) -> Result<Shape> {
        if let Some(shape) = overrides.shape() {
            return Ok(shape);
        }
        if let Some(name) = UNMODELLED.iter().find(|name| self.field(name).is_some()) {
            bail!(
                "with {name}, its layers do not all keep the same keys and values; {BY_HAND} for those that do"
            );
        }
        ensure!(
            !ENCODERS.contains(&self.family()) || self.switch("is_decoder")? == Some(true),
            "{} is an encoder, which keeps no KV cache; measure a run with `gputrace -- COMMAND`",
            self.family()
        );
        let layers = overrides
            .layers
            .or(self.count(&LAYERS)?)
            .context("it has no num_hidden_layers; give --layers")?;
        let attention_heads = self.count(&HEADS)?;
        let (kv_heads, head_elements) = match self.count(&["kv_lora_rank"])? {
            Some(rank) => {
                ensure!(
                    overrides.kv_heads.or(overrides.head_size).is_none(),
                    "it keeps one latent in place of heads; to count them expanded, {BY_HAND} together"
                );
                let rotary = self.number(&["qk_rope_head_dim"], 0)?;
                let rotary = rotary.with_context(|| format!("it has no qk_rope_head_dim; {BY_HAND}"))?;
                notes.push(format!(
                    "Latent attention keeps one compressed vector a token, whole on each device. For a runtime \
                     that expands it, which takes far more, {BY_HAND}."
                ));
                (1, u64::from(rank) + u64::from(rotary))
            }
            None => {
                let key_size = overrides.head_size.map_or_else(|| self.head_size(attention_heads), Ok)?;
                let value_size = overrides.head_size.or(self.count(&["v_head_dim"])?).unwrap_or(key_size);
                let kv_heads = overrides.kv_heads.or(self.kv_heads()?).or(attention_heads);
                let kv_heads = kv_heads.context("it has no num_attention_heads; give --kv-heads")?;
                (kv_heads, u64::from(key_size) + u64::from(value_size))
            }
        };
        let (window_layers, window_tokens) = self.window(layers, notes)?;
        let mut shape =
            Shape { layers, window_layers, window_tokens, kv_heads, head_elements, attention_heads };
        if self.switch("is_encoder_decoder")? == Some(true) {
            shape.layers = layers.saturating_mul(2);
            notes.push(format!(
                "Each of the {layers} decoder layers counts twice, since it also keeps the input's keys and \
                 values. The input is taken to be as long as the context."
            ));
        }
        Ok(shape)
    }

    fn kv_heads(&self) -> Result<Option<u32>> {
        // Falcon's newer layout ignores `multi_query`, and its older one `num_kv_heads`.
        if self.switch("multi_query")? == Some(true) && self.switch("new_decoder_architecture")? != Some(true)
        {
            Ok(Some(1))
        } else if self.switch("multi_query_attention")? == Some(true) {
            self.count(&["multi_query_group_num"])
        } else {
            self.count(&KV_HEADS)
        }
    }

    fn head_size(&self, attention_heads: Option<u32>) -> Result<u32> {
        if let Some(size) = self.count(&HEAD_SIZE)? {
            return Ok(size);
        }
        // Gemma's configs may leave out a head size that is not the quotient.
        let sizes =
            self.count(&HIDDEN_SIZE)?.zip(attention_heads).filter(|_| !self.family().starts_with("gemma"));
        let size = sizes
            .filter(|(hidden, heads)| hidden.is_multiple_of(*heads))
            .map(|(hidden, heads)| hidden / heads);
        size.context("it has no head_dim, and its other fields do not give one; give --head-size")
    }

    /// How many layers slide, and over how many tokens.
    fn window(&self, layers: u32, notes: &mut Vec<String>) -> Result<(u32, u32)> {
        let kinds = self.field("layer_types").and_then(Value::as_array);
        let is_attention = |kind: &Value| {
            matches!(kind.as_str(), Some("full_attention" | "sliding_attention" | "chunked_attention"))
        };
        if let Some(kind) = kinds.into_iter().flatten().find(|kind| !is_attention(kind)) {
            bail!("its {kind} layers keep no keys and values; {BY_HAND} for those that do");
        }
        let is_used = self.switch("use_sliding_window")?;
        let tokens =
            self.number(&["sliding_window"], 0)?.filter(|&tokens| tokens > 0 && is_used != Some(false));
        let Some(tokens) = tokens else { return Ok((0, 0)) };
        let sliding = if let Some(kinds) = kinds {
            kinds.iter().take(layers as usize).filter(|kind| *kind == "sliding_attention").count() as u32
        } else if let Some(period) = self.count(&["sliding_window_pattern"])? {
            layers - layers / period
        } else if let Some(full) = self.number(&["max_window_layers"], 0)?.filter(|_| is_used.is_some()) {
            layers.saturating_sub(full)
        } else if self.family() == "gemma2" {
            layers.div_ceil(2)
        } else if ALL_SLIDING.contains(&self.family()) {
            layers
        } else {
            notes.push(
                "The config does not say which layers have its sliding window, so all count in full."
                    .to_owned(),
            );
            0
        };
        Ok((sliding, tokens))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Of a model with 12 layers and 8 heads of 64, and these further fields.
    fn shape(more: &Value) -> Result<Shape> {
        let mut config = json!({"num_hidden_layers": 12, "num_attention_heads": 8, "hidden_size": 512});
        config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        Config::new(config)?.shape(Overrides::default(), &mut Vec::new())
    }

    #[test]
    fn each_familys_names_give_layers_heads_and_elements() {
        for (more, expected) in [
            (json!({"num_key_value_heads": null}), (12, 8, 128)),
            (json!({"num_key_value_heads": 2.0, "head_dim": 96}), (12, 2, 192)),
            (json!({"multi_query": true, "num_kv_heads": 8}), (12, 1, 128)),
            (json!({"multi_query": true, "new_decoder_architecture": true, "num_kv_heads": 4}), (12, 4, 128)),
            (json!({"multi_query_attention": true, "multi_query_group_num": 2}), (12, 2, 128)),
            (json!({"attn_config": {"kv_n_heads": 4}}), (12, 4, 128)),
            (json!({"text_config": {"n_layer": 3, "n_head": 4, "n_embd": 64}}), (3, 4, 32)),
            (json!({"kv_lora_rank": 256, "qk_rope_head_dim": 32, "v_head_dim": 64}), (12, 1, 288)),
            (json!({"is_encoder_decoder": true, "num_decoder_layers": 5, "d_kv": 16}), (10, 8, 32)),
        ] {
            let shape = shape(&more).unwrap();
            assert_eq!((shape.layers, shape.kv_heads, shape.head_elements), expected, "{more}");
        }
    }

    #[test]
    fn only_layers_that_are_known_to_slide_do() {
        for (mut more, layers) in [
            (json!({"model_type": "mistral"}), 12),
            (json!({"model_type": "gemma2", "head_dim": 64}), 6),
            (json!({"sliding_window_pattern": 6}), 10),
            (json!({"layer_types": ["sliding_attention", "full_attention"]}), 1),
            (json!({"use_sliding_window": true, "max_window_layers": 9}), 3),
            (json!({"use_sliding_window": false, "max_window_layers": 9}), 0),
            (json!({"model_type": "unheard_of"}), 0),
        ] {
            more["sliding_window"] = 100.into();
            assert_eq!(shape(&more).unwrap().window_layers, layers, "{more}");
        }
    }

    #[test]
    fn what_cannot_be_modelled_is_refused_with_a_remedy() {
        for (more, remedy) in [
            (json!({"mamba_d_state": 16}), "--kv-heads"),
            (json!({"layer_types": ["linear_attention"]}), "--kv-heads"),
            (json!({"model_type": "bert"}), "gputrace -- COMMAND"),
            (json!({"model_type": "gemma3_text"}), "--head-size"),
            (json!({"text_config": {"model_type": "llama"}}), "--layers"),
            (json!({"num_key_value_heads": "2"}), "without quotes"),
            (json!({"num_attention_heads": 0}), "from 1 up"),
        ] {
            assert!(shape(&more).unwrap_err().to_string().contains(remedy), "{more}");
        }
    }
}
