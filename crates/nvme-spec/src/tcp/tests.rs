use zerocopy::IntoBytes;

use super::*;

#[test]
fn the_handshake_has_the_specified_bytes() {
    let request = IcReq::new(dgst::HEADER, 3);
    assert_eq!(request.as_bytes()[..16], [0, 0, 128, 0, 128, 0, 0, 0, 0, 0, 0, 1, 3, 0, 0, 0]);
    let response = IcResp::new(dgst::DATA, 0x2_0000);
    assert_eq!(response.as_bytes()[..16], [1, 0, 128, 0, 128, 0, 0, 0, 0, 0, 0, 2, 0, 0, 2, 0]);
}

#[test]
fn digests_count_towards_the_data_offset_and_the_length() {
    let framing = Framing::new(dgst::HEADER | dgst::DATA, 0).unwrap();
    let data = DataHeader::h2c(framing, 0x0201, 0x0403, 512, 4096, flags::LAST_PDU);
    assert_eq!(data.header.as_bytes(), [6, 0b111, 24, 28, 32, 0x10, 0, 0]);
    assert_eq!(data.as_bytes()[8..], [1, 2, 3, 4, 0, 2, 0, 0, 0, 0x10, 0, 0, 0, 0, 0, 0]);
}

#[test]
fn a_pdu_without_data_has_no_padding_or_data_digest() {
    let framing = Framing::new(dgst::HEADER | dgst::DATA, MAX_PDA_Z).unwrap();
    let capsule = CapsuleCmd::new(framing, Command::keep_alive(), 0);
    assert_eq!(capsule.header.as_bytes(), [4, 1, 72, 0, 76, 0, 0, 0]);
    assert_eq!(R2t::new(framing, 0, 0, 0, 4096).header.as_bytes(), [9, 1, 24, 0, 28, 0, 0, 0]);
}

#[test]
fn data_is_aligned_as_the_receiver_asked() {
    for (pda_z, pdo) in [(0, 76), (2, 84), (17, 144), (MAX_PDA_Z, 128)] {
        let framing = Framing::new(dgst::HEADER, pda_z).unwrap();
        let header = CapsuleCmd::new(framing, Command::default(), 512).header;
        assert_eq!((header.pdo, header.plen.get()), (pdo, u32::from(pdo) + 512));
    }
    assert_eq!(Framing::new(0, MAX_PDA_Z + 1), None);
}

#[test]
fn a_termination_request_quotes_at_most_128_bytes() {
    let error = FatalError::HEADER_DIGEST_ERROR;
    let (request, quoted) = TermReq::new(PduType::C2H_TERM_REQ, error, 0x0403_0201, &[0; 200]);
    assert_eq!(request.as_bytes()[..14], [3, 0, 24, 0, 152, 0, 0, 0, 3, 0, 1, 2, 3, 4]);
    assert_eq!((request.error(), quoted.len()), (error, 128));
}
