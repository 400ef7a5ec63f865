//! A wake-up that keeps until one task has taken it. Rings in a row may wake it once.

use async_channel::{Receiver, Sender};

pub struct Bell(Sender<()>, Receiver<()>);

impl Default for Bell {
    fn default() -> Self {
        let (sender, receiver) = async_channel::bounded(1);
        Self(sender, receiver)
    }
}

impl Bell {
    pub fn ring(&self) {
        let _ = self.0.try_send(());
    }

    /// Ends every wait, now and in future.
    pub fn close(&self) {
        self.0.close();
    }

    /// Takes a ring if there is one, without waiting.
    pub fn take(&self) -> bool {
        self.1.try_recv().is_ok()
    }

    pub async fn rung(&self) {
        let _ = self.1.recv().await;
    }
}
