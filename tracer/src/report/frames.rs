//! Tells a job's own frames from its libraries', and puts frames and holders into words.

use super::schema::{Holder, HolderOrigin};
use crate::model::stack::Frame;

/// It is in Python's library or a package, and not the job's own code.
pub fn is_installed(frame: &Frame) -> bool {
    ["/site-packages/", "/dist-packages/", "/lib/python3"].iter().any(|part| frame.file.contains(part))
        || frame.file.starts_with("<frozen")
}

/// The line of the job's own that a stack passed through last.
pub fn own_frame(stack: &[Frame]) -> Option<&Frame> {
    let is_torch = |frame: &&Frame| is_installed(frame) && frame.file.contains("/torch/");
    stack
        .iter()
        .find(|frame| !is_installed(frame))
        .or(stack.iter().find(|frame| !is_torch(frame)))
        .or(stack.first())
}

/// As in "train.py:9 in step".
pub fn describe_frame(frame: &Frame) -> String {
    let file = frame.file_name();
    match frame.line {
        Some(line) => format!("{file}:{line} in {}", frame.function),
        None => format!("{} in {file}", frame.function),
    }
}

impl Holder {
    /// Where its memory was taken, in a few words.
    pub fn label(&self) -> String {
        // The first native frame is the driver's own function.
        let native = self.native_stack.iter().skip(1).find(|frame| !frame.file.contains("libcuda"));
        own_frame(&self.stack).or(native).map_or(self.why_frameless().to_owned(), describe_frame)
    }

    /// Its Python frames and then its native ones, outermost first, with a label for each gap.
    pub fn path(&self) -> Vec<Frame> {
        let outermost_first = |stack: &[Frame], is_cut: bool| {
            let gap = (is_cut && !stack.is_empty()).then(|| Frame::label("(outer frames not kept)"));
            gap.into_iter().chain(stack.iter().rev().cloned()).collect::<Vec<_>>()
        };
        let mut frames = outermost_first(&self.stack, self.stack_is_cut);
        if frames.is_empty() {
            frames.push(Frame::label(self.why_frameless()));
        }
        frames.extend(outermost_first(&self.native_stack, self.native_stack_is_cut));
        frames
    }

    fn why_frameless(&self) -> &'static str {
        match self.origin {
            HolderOrigin::Backward => "(backward pass)",
            HolderOrigin::BeforeAttach => "(from before the attach)",
            HolderOrigin::Native => "(threads with no Python frames)",
            HolderOrigin::Python | HolderOrigin::Cut => "(stack not kept)",
        }
    }
}
