//! Where in a job's code something happened.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Numbers the distinct stacks of one run.
pub type StackId = u32;

/// In one run. A large model's training has a few thousand.
pub const MAX_STACKS: usize = 65_536;

/// Numbers the copies of native stacks, each of which is unwound some time after its call.
pub type SampleId = u32;

#[derive(Clone, Debug, Deserialize, Eq, Hash, JsonSchema, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Frame {
    pub function: String,
    /// A source file, or for native code the library.
    pub file: String,
    /// Null for native code, and where the line table could not be read.
    pub line: Option<u32>,
}

impl Frame {
    /// Words that stand among frames, and are told from them by having no file.
    pub fn label(text: &str) -> Self {
        Self { function: text.to_owned(), file: String::new(), line: None }
    }

    pub fn file_name(&self) -> &str {
        self.file.rsplit('/').next().unwrap_or_default()
    }
}

#[derive(Clone, Debug, Default, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub struct Stack {
    /// Innermost first.
    pub frames: Vec<Frame>,
    /// Outer frames are missing.
    pub is_cut: bool,
}

/// Who asked for some memory.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Caller {
    /// A thread with no Python frames, or one whose stack was not taken.
    #[default]
    Native,
    Python(StackId),
    /// One of the threads that run the backward pass.
    Backward,
    /// Its stack was past a limit, or was lost.
    Cut,
    /// It was taken before the probes were in place.
    Earlier,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Origin {
    pub caller: Caller,
    pub native: Option<SampleId>,
}
