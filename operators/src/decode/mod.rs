//! Gives instructions and events their names, and their arguments as JSON.
//!
//! An IDL is compiled once into layouts, which one reader follows, so no code is generated. The
//! built-in programs are layouts too, from a shorter notation. Anything else implements [`Decoder`].
//! Nothing that a decoder does to one instruction, even a panic, affects another.

mod anchor;
mod args;
pub(crate) mod builtin;
mod codama;
pub(crate) mod events;
mod idl;
mod layout;
pub mod path;
mod read;
mod registry;

use slotflow_chain::Address;

pub use self::args::Args;
pub use self::builtin::is_dex;
pub use self::idl::{Idl, IdlError};
pub(crate) use self::registry::Program;
pub use self::registry::{Decoders, Registry};

/// Decodes one program. It is asked before any IDL, and `None` leaves the bytes to those.
pub trait Decoder: Send + Sync {
    /// The program's address.
    fn program(&self) -> Address;

    /// The `protocol` of its rows, unless the program is built in.
    fn protocol(&self) -> &str;

    /// Names the instruction with this data, and writes its arguments.
    fn instruction(&self, data: &[u8], args: &mut Args<'_>) -> Option<Decoded<'_>>;

    /// Does the same for the bytes of an event.
    fn event(&self, _data: &[u8], _args: &mut Args<'_>) -> Option<Decoded<'_>> {
        None
    }
}

/// What an instruction or an event was found to be.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Decoded<'a> {
    /// Its name.
    pub name: &'a str,
    /// How far its arguments could be read.
    pub fit: Fit,
}

/// How some bytes fit what was expected of them, from best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    /// Every argument was read, and no byte was left.
    Whole,
    /// The decoder knows only some of the arguments, or none.
    Partial,
    /// Every argument was read, and bytes were left.
    Longer,
    /// The bytes ended before the arguments did.
    Shorter,
    /// A value is not of its type, or passes a limit. Those before it were read.
    Invalid,
}

impl Fit {
    /// The value of the `decoded` column.
    pub fn name(self) -> &'static str {
        match self {
            Self::Whole => "whole",
            Self::Partial => "partial",
            Self::Longer => "longer",
            Self::Shorter => "shorter",
            Self::Invalid => "invalid",
        }
    }
}
