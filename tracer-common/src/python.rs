//! How to walk a Python interpreter's frames, and the records that the walk writes.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

use crate::records::Header;

/// The innermost frames that are kept.
pub const MAX_FRAMES: usize = 64;
/// Of a longer name or path, the end is kept.
pub const NAME_BYTES: usize = 256;
pub const FILE_BYTES: usize = 1024;
/// Of a longer line table, the start is kept.
pub const LINE_TABLE_BYTES: usize = (32 << 10) - 1;

/// Values of a frame's `owner`, from 3.11 on. The last and any above it mark the interpreter's
/// own frames, which run none of the job's code.
pub const OWNED_BY_GENERATOR: u8 = 1;
pub const OWNED_BY_INTERPRETER: u8 = 3;

/// Byte offsets that every supported version shares: in a `str` or `bytes`, and in a thread state.
pub const OBJECT_LENGTH: u64 = 16;
pub const STRING_STATE: u64 = 32;
pub const BYTES_DATA: u64 = 32;
pub const THREAD_PREVIOUS: u8 = 0;
pub const THREAD_NEXT: u8 = 8;

/// Byte offsets in one version's structures, named `struct_member`. Most are single bytes, which
/// the verifier knows to be small.
#[derive(Clone, Copy, Debug, Default, Eq, FromBytes, Immutable, IntoBytes, PartialEq)]
#[repr(C)]
pub struct Layout {
    pub runtime_main_interpreter: u16,
    pub interpreter_threads: u16,
    pub minor_version: u8,
    /// It comes after the other members that are read.
    pub thread_id: u8,
    pub thread_frame: u8,
    /// Non-zero if `thread_frame` leads to a `_PyCFrame`, which holds the frame at `cframe_frame`.
    pub has_cframe: u8,
    pub cframe_frame: u8,
    /// To the end of the last member that is read.
    pub frame_bytes: u8,
    pub frame_previous: u8,
    pub frame_code: u8,
    /// Up to 3.10 a 32-bit index, and then a pointer.
    pub frame_instruction: u8,
    /// Zero up to 3.10.
    pub frame_owner: u8,
    /// The 32 bits that best tell code objects apart: a serial number, or else the first line.
    pub code_serial: u8,
    pub code_first_line: u8,
    pub code_file: u8,
    pub code_name: u8,
    /// It comes after the four above.
    pub code_line_table: u8,
    /// Both zero up to 3.10.
    pub code_first_traceable: u8,
    pub code_instructions: u8,
    pub ascii_data: u8,
    pub unicode_data: u8,
    pub padding: u8,
}

impl Layout {
    /// For a 64-bit CPython 3 with the GIL. A test holds each against the real headers.
    pub fn of(minor_version: u8) -> Option<Self> {
        let column = usize::from(minor_version).checked_sub(9).filter(|&column| column < 6)?;
        // The columns are 3.9 to 3.14.
        let pick = |row: [u8; 6]| row[column];
        Some(Self {
            // From 3.13 on these two can move in any release, which then says where they are.
            runtime_main_interpreter: pick([40, 40, 48, 48, 0, 0]).into(),
            interpreter_threads: pick([8, 8, 16, 72, 0, 0]).into(),
            minor_version,
            thread_id: pick([176, 176, 152, 136, 152, 152]),
            thread_frame: pick([24, 24, 56, 56, 72, 72]),
            has_cframe: pick([0, 0, 1, 1, 0, 0]),
            cframe_frame: pick([0, 0, 8, 0, 0, 0]),
            frame_bytes: pick([108, 100, 70, 71, 71, 75]),
            frame_previous: pick([24, 24, 48, 8, 8, 8]),
            frame_code: pick([32, 32, 32, 0, 0, 0]),
            frame_instruction: pick([104, 96, 56, 56, 56, 56]),
            frame_owner: pick([0, 0, 69, 70, 70, 74]),
            code_serial: pick([40, 40, 72, 92, 92, 92]),
            code_first_line: pick([40, 40, 72, 68, 68, 68]),
            code_file: pick([104, 104, 112, 112, 112, 112]),
            code_name: pick([112, 112, 120, 120, 120, 120]),
            code_line_table: pick([120, 120, 136, 136, 136, 136]),
            code_first_traceable: pick([0, 0, 168, 176, 184, 192]),
            code_instructions: pick([0, 0, 184, 192, 200, 208]),
            ascii_data: pick([48, 48, 48, 40, 40, 40]),
            unicode_data: pick([72, 72, 72, 56, 56, 56]),
            padding: 0,
        })
    }
}

/// One process's interpreter. Keyed by pid.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Interpreter {
    /// The address of `_PyRuntime`.
    pub runtime: u64,
    /// Changes at each fork and exec, so that no two process images share a key.
    pub image: u64,
    /// For the loader: where the interpreter's code is mapped, and from which file.
    pub mapping_start: u64,
    pub inode: u64,
    pub layout: Layout,
}

/// Follows the header of each record.
#[derive(Clone, Copy, Debug, Eq, Immutable, IntoBytes, KnownLayout, PartialEq, TryFromBytes)]
#[repr(u64)]
pub enum Part {
    Code,
    Stack,
}

/// The `state` bits of a `str`.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub struct StringState(pub u32);

impl StringState {
    #[inline(always)]
    pub fn character_bytes(self) -> u32 {
        self.0 >> 2 & 7
    }

    /// Whether the characters follow the object, as they do in all but subclasses.
    #[inline(always)]
    pub fn is_compact(self) -> bool {
        self.0 >> 5 & 1 != 0
    }

    /// All ones for ASCII, whose characters start earlier, and otherwise zero.
    #[inline(always)]
    pub fn ascii_mask(self) -> u64 {
        u64::from(self.0 >> 6 & 1).wrapping_neg()
    }
}

/// The end of a `str`, as the interpreter stores it.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Text<const BYTES: usize> {
    pub whole_bytes: u64,
    pub state: StringState,
    /// Negative if the characters could not be read.
    pub status: i32,
    pub end: [u8; BYTES],
}

/// A code object, which comes before any stack that names it. Its line table ends the record.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Code {
    pub header: Header,
    pub part: u64,
    pub id: u64,
    /// Rises with the bytes that were sent. The programs rely only on code that they sent in the
    /// current generation, which lets the loader forget the rest.
    pub generation: u64,
    pub minor_version: u64,
    pub instructions_address: u64,
    pub first_line: i32,
    /// The instructions before this one only set up the frame.
    pub first_traceable: i32,
    /// Negative if the line table could not be read.
    pub line_table_status: i64,
    pub name: Text<NAME_BYTES>,
    pub file: Text<FILE_BYTES>,
}

#[derive(Clone, Copy, Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Frame {
    /// The id of a [`Code`].
    pub code: u64,
    /// The value at [`Layout::frame_instruction`].
    pub instruction: u64,
    pub owner: u64,
}

#[derive(Clone, Copy, Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Frames {
    pub count: u32,
    /// Non-zero if there are, or may be, further frames.
    pub is_cut: u32,
    pub innermost_first: [Frame; MAX_FRAMES],
}

#[derive(Clone, Copy, Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Stack {
    pub header: Header,
    pub part: u64,
    pub key: u64,
    pub frames: Frames,
}
