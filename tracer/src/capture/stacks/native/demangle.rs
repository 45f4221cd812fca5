//! Turns a symbol into a function's name, with bounded work whatever the symbol.

use std::fmt::{self, Write};

use cpp_demangle::{DemangleOptions, ParseOptions, Symbol};

const MAX_NAME_BYTES: usize = 256;
/// The C++ parser backtracks, and its time is exponential in this: at its default, a name of sixty
/// bytes can take minutes. One in thirty of PyTorch's names is deeper.
const MAX_PARSE_DEPTH: u32 = 48;

/// Has no parameter list or return type. One that is incomplete ends with an ellipsis.
pub fn function_name(symbol: &str) -> String {
    let mut name = Bounded::default();
    let outcome = if let Ok(rust) = rustc_demangle::try_demangle(symbol)
        && symbol.starts_with('_')
    {
        write!(name, "{rust:#}")
    } else if symbol.starts_with("_Z") {
        write_cpp(&mut name, symbol)
    } else {
        name.write_str(symbol)
    };
    if outcome.is_err() {
        name.0.push('…');
    }
    name.0
}

fn write_cpp(name: &mut Bounded, symbol: &str) -> fmt::Result {
    // After a dot comes the compiler's mark on a piece or a copy of the function.
    let whole = symbol.split('.').next().unwrap_or(symbol);
    let limits = ParseOptions::default().recursion_limit(MAX_PARSE_DEPTH);
    // The parser adds one to a template parameter's number, with no check.
    if !whole.contains(&format!("T{}", isize::MAX))
        && let Ok(parsed) = Symbol::new_with_options(whole.as_bytes(), &limits)
    {
        let outcome = parsed.structured_demangle(name, &DemangleOptions::new().no_params().no_return_type());
        if outcome.is_ok() || !name.0.is_empty() {
            return outcome;
        }
    }
    match leading_scopes(whole)[..] {
        [] => name.write_str(symbol),
        ref scopes => name.write_str(&scopes.join("::")).and(Err(fmt::Error)),
    }
}

/// The namespaces and classes that a C++ symbol starts with, as far as its first template argument.
fn leading_scopes(symbol: &str) -> Vec<&str> {
    let mut rest = symbol.trim_start_matches(['_', 'Z', 'N', 'K', 'L']);
    let mut scopes = Vec::new();
    if let Some(after) = rest.strip_prefix("St") {
        scopes.push("std");
        rest = after;
    }
    loop {
        let (digits, after) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
        let Some((scope, after)) = digits.parse().ok().and_then(|len| after.split_at_checked(len)) else {
            return scopes;
        };
        scopes.push(if scope.starts_with("_GLOBAL__N") { "(anonymous namespace)" } else { scope });
        rest = after;
    }
}

/// Fails once it is full, which also stops a name whose back-references double it at each step.
#[derive(Default)]
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let fitting = &text[..text.floor_char_boundary(MAX_NAME_BYTES - self.0.len())];
        self.0.push_str(fitting);
        if fitting.len() == text.len() { Ok(()) } else { Err(fmt::Error) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    #[test]
    fn names_have_no_parameters_hashes_or_marks() {
        for (symbol, name) in [
            ("cuMemAlloc_v2", "cuMemAlloc_v2"),
            ("_ZN5model6BufferIfE4growEm.isra.0", "model::Buffer<float>::grow"),
            ("_ZN5model4takeILi3EEEvm", "model::take<3>"),
            ("_ZN5model4grow17h0123456789abcdefE", "model::grow"),
            ("_RNvCs1234_5model4grow", "model::grow"),
            ("_Z?", "_Z?"),
            ("_Z1fT9223372036854775807_", "f…"),
        ] {
            assert_eq!(function_name(symbol), name);
        }
    }

    #[test]
    fn a_name_too_deep_to_parse_keeps_its_scopes() {
        let deep = format!("_ZN3c104impl4wrapI{}i{}E4callEv", "1aI".repeat(20), "E".repeat(20));
        assert_eq!(function_name(&deep), "c10::impl::wrap…");
    }

    #[test]
    fn names_built_to_take_for_ever_do_not() {
        for depth in 1..40 {
            assert_eq!(function_name(&format!("_Z1f{}", "StIL".repeat(depth))), "f…");
        }
        // Each argument is a pair of the one before.
        let pairs: String =
            "123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ".chars().map(|id| format!("S0_IS{id}_S{id}_E")).collect();
        let name = function_name(&format!("_Z1fI1pIiiE{pairs}Evv"));
        assert!(
            name.starts_with("f<p<int, int>, p<p<int, int>, p<int, int> >") && name.ends_with('…'),
            "{name}"
        );
        assert_eq!(function_name(&"é".repeat(2000)), "é".repeat(MAX_NAME_BYTES / 2) + "…");
    }

    #[test]
    fn fuzz_symbols() {
        const SYMBOLS: [&str; 6] = [
            "_ZN5model6BufferIfE4growEm.isra.0",
            "_ZNSt6vectorIN2at6TensorESaIS1_EE17_M_realloc_insertIJRKS1_EEEvT_",
            "_ZZN3c104impl4wrapILi3EEEvvENKUlvE_clEv",
            "_Z1fIiEDTplfp_Li1EET_",
            "_ZN5model4grow17h0123456789abcdefE",
            "_RINvNtCs1234_4core3ptr13drop_in_placeNtB2_3BoxEB4_",
        ];
        const TOKENS: [&str; 28] = [
            "I", "E", "N", "L", "J", "X", "Z", "F", "P", "K", "M", "A1_", "St", "S_", "S0_", "T_", "1a",
            "DT", "Dp", "cv", "cl", "sr", "pl", "Ul", "L_Z", "B_", "u9", "$u20$",
        ];
        fuzz::run(1000, |dice| {
            // A few tokens over and over are what makes a parser backtrack.
            let motif: String = (0..=dice.below(4)).map(|_| dice.pick(&TOKENS)).collect();
            let (symbol, tokens) = (dice.pick(&SYMBOLS), [motif.as_str(), dice.pick(&TOKENS)]);
            let symbol = dice.garble_text(symbol, &tokens);
            let name = function_name(&symbol);
            assert!(name.len() <= MAX_NAME_BYTES + '…'.len_utf8());
            name != symbol
        });
    }
}
