//! The machine's own address.

use std::net::IpAddr;

use crate::sys::Result;

pub fn node_address() -> Option<IpAddr> {
    None
}

pub struct AddressChanges;

/// Subscribe first, then read `node_address`, so that no change is missed.
pub fn address_changes() -> Result<AddressChanges> {
    Ok(AddressChanges)
}

impl AddressChanges {
    /// Completes when `node_address` may have changed.
    pub async fn next(&self) {
        std::future::pending().await
    }
}
