//! Says whether a model fits, and shows the arithmetic.

use super::document::{Block, Column, Headline, Table};
use crate::{estimate::Estimate, model::units::Unit};

pub fn compose(estimate: &Estimate, unit: Unit) -> Vec<Block> {
    let Estimate { load, deployment, .. } = estimate;
    let (beams, devices) = (load.beams, deployment.devices);
    let title = format!(
        "an estimate for a batch of {}{} at {} tokens{}",
        load.batch,
        if beams > 1 { format!(" with {beams} beams") } else { String::new() },
        load.context_tokens,
        if devices > 1 { format!(", on each of {devices} devices") } else { String::new() },
    );
    let rows = [
        ("weights", estimate.weights_bytes),
        ("activations", estimate.activations_bytes),
        ("KV cache", estimate.kv_cache_bytes),
        ("total", estimate.total_bytes),
    ];
    let table = Table {
        columns: vec![Column::text("Part"), Column::number("Size")],
        rows: rows.map(|(part, bytes)| vec![part.to_owned(), unit.format(bytes)]).into(),
    };
    let notes = [cache(estimate), activations(estimate, unit)].into_iter().chain(estimate.notes.clone());
    vec![
        Block::Title(title),
        Block::Headlines(headlines(estimate, unit)),
        Block::Table(table),
        Block::Heading("Notes".to_owned()),
        Block::List(notes.collect()),
    ]
}

fn headlines(estimate: &Estimate, unit: Unit) -> Vec<Headline> {
    let total = unit.format(estimate.total_bytes);
    let verdict =
        estimate.memory_bytes.map_or(format!("none: it needs {total} of an unknown device"), |bytes| {
            let (memory, gap) = (unit.format(bytes), unit.format(bytes.abs_diff(estimate.total_bytes)));
            if estimate.fits == Some(true) {
                format!("fits: {total} of {memory}, with {gap} to spare")
            } else {
                format!("does not fit: {total} of {memory}, {gap} too much")
            }
        });
    // Activations that were not measured are held flat, and real ones would leave less room.
    let bound = if estimate.activations.recorded.is_none() { "at most " } else { "" };
    let batch = estimate.largest_batch.map(|batch| match batch {
        0 => "none at this context".to_owned(),
        _ => format!("{bound}{batch} at this context"),
    });
    let context = estimate.largest_context_tokens.map(|tokens| match tokens {
        0 => "none at this batch".to_owned(),
        u32::MAX => "not limited by memory".to_owned(),
        _ if Some(tokens) == estimate.deployment.max_context_tokens => {
            format!("{tokens} tokens, the model's limit")
        }
        _ => format!("{bound}{tokens} tokens at this batch"),
    });
    [("Verdict", Some(verdict)), ("Largest batch", batch), ("Largest context", context)]
        .into_iter()
        .filter_map(|(label, value)| Some(Headline { label, value: value?, detail: None }))
        .collect()
}

fn cache(Estimate { deployment, .. }: &Estimate) -> String {
    let shape = deployment.shape;
    let copies = if deployment.cache_copies > 1 { ", in two copies" } else { "" };
    let window = match shape.window_layers {
        0 => String::new(),
        layers => format!(
            " {layers} layers keep only the latest {} tokens; --no-window counts them in full.",
            shape.window_tokens
        ),
    };
    format!(
        "Each token of each sequence caches layers × KV heads × elements × bytes = {} × {} × {} × {}{copies}.{window}",
        shape.layers,
        deployment.device_kv_heads(),
        shape.head_elements,
        deployment.element_bytes
    )
}

fn activations(Estimate { activations, .. }: &Estimate, unit: Unit) -> String {
    let fixed = unit.format(activations.fixed_bytes);
    match activations.recorded {
        None => format!(
            "Activations, with the runtime's own memory, are taken as {fixed} at any batch and context, though \
             real ones grow with both. Set --activations, or measure them with --recording."
        ),
        Some(recorded) => format!(
            "The recorded run, taken as a batch of {} at {} tokens, held {} beyond its weights and KV cache. That \
             is scaled by batch × beams × context, and {fixed} of allocator cache and driver's context is added.",
            recorded.batch,
            recorded.context_tokens,
            unit.format(activations.scaled_bytes)
        ),
    }
}
