package loadgen

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"net"
	"sync"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

// receiveWindow is so wide that flow control never holds a reply back.
const receiveWindow = 1 << 30

// multiplexed is an HTTP/2 session. Request n travels on stream 2n+1.
type multiplexed struct {
	framer   *http2.Framer
	headers  []hpack.HeaderField
	body     []byte
	received uint32 // bytes of data since the last window update

	writing sync.Mutex // guards the rest, and the framer's writes
	out     *bufio.Writer
	encoder *hpack.Encoder
	block   bytes.Buffer
	sent    uint32
}

func openHTTP2(conn net.Conn, t *Target) (session, error) {
	return newMultiplexed(conn, t, "GET", nil, hpack.HeaderField{Name: "accept-encoding", Value: "gzip"})
}

// openGRPC calls the unary method that the URL's path names, with an empty message.
func openGRPC(conn net.Conn, t *Target) (session, error) {
	const messageHeaderSize = 5
	return newMultiplexed(conn, t, "POST", make([]byte, messageHeaderSize),
		hpack.HeaderField{Name: "content-type", Value: "application/grpc"}, hpack.HeaderField{Name: "te", Value: "trailers"})
}

func newMultiplexed(conn net.Conn, t *Target, method string, body []byte, headers ...hpack.HeaderField) (session, error) {
	scheme := "http"
	if t.protocol.tls != "" {
		scheme = "https"
	}
	m := &multiplexed{out: bufio.NewWriter(conn), body: body, headers: append([]hpack.HeaderField{
		{Name: ":method", Value: method}, {Name: ":scheme", Value: scheme},
		{Name: ":authority", Value: t.url.Host}, {Name: ":path", Value: t.url.RequestURI()},
	}, headers...)}
	m.encoder = hpack.NewEncoder(&m.block)
	m.framer = http2.NewFramer(m.out, bufio.NewReaderSize(conn, 16<<10))
	const defaultTableSize = 4096
	m.framer.ReadMetaHeaders = hpack.NewDecoder(defaultTableSize, nil)
	return m, m.write(func() error {
		_, err := m.out.WriteString(http2.ClientPreface)
		return errors.Join(err,
			m.framer.WriteSettings(http2.Setting{ID: http2.SettingInitialWindowSize, Val: receiveWindow}),
			m.framer.WriteWindowUpdate(0, receiveWindow))
	})
}

// write sends the frames that it is given in one piece.
func (m *multiplexed) write(frames func() error) error {
	m.writing.Lock()
	defer m.writing.Unlock()
	return errors.Join(frames(), m.out.Flush())
}

func (m *multiplexed) send() error {
	return m.write(func() (err error) {
		stream := 2*m.sent + 1
		m.sent++
		m.block.Reset()
		for _, field := range m.headers {
			err = errors.Join(err, m.encoder.WriteField(field))
		}
		err = errors.Join(err, m.framer.WriteHeaders(http2.HeadersFrameParam{
			StreamID: stream, BlockFragment: m.block.Bytes(), EndHeaders: true, EndStream: m.body == nil,
		}))
		if m.body != nil {
			err = errors.Join(err, m.framer.WriteData(stream, true, m.body))
		}
		return err
	})
}

func (m *multiplexed) receive() (uint64, error) {
	for {
		frame, err := m.framer.ReadFrame()
		if err != nil {
			return 0, err
		}
		if ended, err := m.handle(frame); ended || err != nil {
			return uint64(frame.Header().StreamID / 2), err
		}
	}
}

// handle acts on a frame and reports whether it ends a reply.
func (m *multiplexed) handle(frame http2.Frame) (ended bool, err error) {
	switch f := frame.(type) {
	case *http2.MetaHeadersFrame:
		for _, field := range f.Fields {
			if field.Name == ":status" && field.Value >= "400" || field.Name == "grpc-status" && field.Value != "0" {
				return false, refusal([]byte(field.Name + " " + field.Value))
			}
		}
		return f.StreamEnded(), nil
	case *http2.DataFrame:
		if m.received += f.Length; m.received > receiveWindow/2 {
			err = m.write(func() error { return m.framer.WriteWindowUpdate(0, m.received) })
			m.received = 0
		}
		return f.StreamEnded(), err
	case *http2.SettingsFrame:
		if !f.IsAck() {
			err = m.write(m.framer.WriteSettingsAck)
		}
	case *http2.PingFrame:
		if !f.IsAck() {
			err = m.write(func() error { return m.framer.WritePing(true, f.Data) })
		}
	case *http2.RSTStreamFrame:
		if f.ErrCode != http2.ErrCodeNo {
			err = fmt.Errorf("the server reset a stream with %v: it may allow fewer streams on a connection", f.ErrCode)
		}
	}
	return false, err
}
