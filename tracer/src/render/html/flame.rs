//! Merges the holders' stacks into trees, as data for `flame.js`.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Serialize;

use super::markup::chart_label;
use crate::{
    model::stack::Frame,
    report::{
        frames::{describe_frame, is_installed},
        schema::{Holder, Report},
    },
};

/// The largest are kept. It bounds the page's size, and is more than a screen can tell apart.
const MOST_NODES: usize = 1000;

#[derive(Serialize)]
pub struct Graph {
    title: &'static str,
    /// Largest first, which puts the root first and each parent before its children.
    nodes: Vec<Node>,
}

#[derive(Serialize)]
struct Node {
    parent: Option<usize>,
    bytes: u64,
    label: String,
    file: String,
    /// A colour in `page.css`.
    tone: &'static str,
}

pub fn describe(report: &Report) -> Vec<Graph> {
    let metric = report.holders_peak.as_ref().map_or("", |peak| peak.metric.name());
    let kinds = [
        ("At the peak", metric, &report.holders),
        ("At the end", "still held at the end", &report.holders_at_end),
        ("Driver allocations", "gpu_allocations", &report.allocation_holders),
    ];
    let graphs = kinds.map(|(title, root, holders)| Graph { title, nodes: largest(merge(root, holders)) });
    graphs.into_iter().filter(|graph| graph.nodes[0].bytes > 0).collect()
}

impl Node {
    fn new(parent: Option<usize>, frame: &Frame) -> Self {
        let (label, tone) = match frame.line {
            _ if frame.file.is_empty() => (frame.function.clone(), "stackless"),
            Some(_) if !is_installed(frame) => (describe_frame(frame), "own"),
            _ => (describe_frame(frame), "installed"),
        };
        Self { parent, bytes: 0, label: chart_label(&label), file: chart_label(&frame.file), tone }
    }
}

fn merge(root: &str, holders: &[Holder]) -> Vec<Node> {
    let mut nodes = vec![Node::new(None, &Frame::label(root))];
    let mut children = BTreeMap::new();
    for holder in holders {
        let mut position = 0;
        nodes[0].bytes = holder.bytes.saturating_add(nodes[0].bytes);
        for frame in holder.path() {
            position = *children.entry((position, frame)).or_insert_with_key(|(parent, frame)| {
                nodes.push(Node::new(Some(*parent), frame));
                nodes.len() - 1
            });
            nodes[position].bytes = holder.bytes.saturating_add(nodes[position].bytes);
        }
    }
    nodes
}

fn largest(nodes: Vec<Node>) -> Vec<Node> {
    let mut kept: Vec<_> = nodes.into_iter().enumerate().collect();
    // The sort is stable, so a parent stays ahead of a child of the same size.
    kept.sort_by_key(|(_, node)| Reverse(node.bytes));
    kept.truncate(MOST_NODES);
    let moved_to: BTreeMap<_, _> = kept.iter().enumerate().map(|(new, (old, _))| (*old, new)).collect();
    kept.into_iter().map(|(_, node)| Node { parent: node.parent.map(|old| moved_to[&old]), ..node }).collect()
}
