package oslo

import (
	"bytes"
	"compress/bzip2"
	"compress/zlib"
	"fmt"
	"io"

	amqp "github.com/rabbitmq/amqp091-go"
)

// inflate undoes a sender's kombu_compression. It stops one byte past limit, which is enough to be refused.
func inflate(delivery amqp.Delivery, limit int) (body []byte, err error) {
	var reader io.Reader = bytes.NewReader(delivery.Body)
	switch method, _ := delivery.Headers["compression"].(string); method {
	case "":
		return delivery.Body, nil
	case "application/x-gzip": // kombu's name for zlib.
		reader, err = zlib.NewReader(reader)
	case "application/x-bz2":
		reader = bzip2.NewReader(reader)
	default:
		return nil, fmt.Errorf("compression %.64q is not supported; set the sender's kombu_compression to gzip or bzip2", method)
	}
	if err == nil {
		body, err = io.ReadAll(io.LimitReader(reader, int64(limit)+1))
	}
	if err != nil {
		return nil, fmt.Errorf("decompress: %w", err)
	}
	return body, nil
}
