//! slotflow with a decoder of its own, for the program that manages address lookup tables.
//!
//! ```sh
//! cargo run --release --example decoder -- run --files ./blocks
//! ```

use slotflow::{Address, Args, Decoded, Decoder, Fit, Plugins, address, base58};

struct LookupTables;

impl Decoder for LookupTables {
    fn program(&self) -> Address {
        address("AddressLookupTab1e1111111111111111111111111")
    }

    fn protocol(&self) -> &str {
        "lookup_table"
    }

    fn instruction(&self, data: &[u8], args: &mut Args<'_>) -> Option<Decoded<'_>> {
        let (tag, rest) = data.split_first_chunk()?;
        let name = match u32::from_le_bytes(*tag) {
            0 => {
                args.field("recent_slot", u64::from_le_bytes(*rest.first_chunk()?));
                "create"
            }
            1 => "freeze",
            2 => {
                let (addresses, _) = rest.get(8..)?.as_chunks::<32>();
                let texts: Vec<_> = addresses.iter().map(|bytes| base58::encode(bytes)).collect();
                args.field("addresses", texts);
                "extend"
            }
            3 => "deactivate",
            4 => "close",
            _ => return None,
        };
        args.name_accounts(&["table", "authority"]);
        Some(Decoded { name, fit: Fit::Whole })
    }
}

fn main() -> std::process::ExitCode {
    Plugins::default().decoder(LookupTables).main()
}
